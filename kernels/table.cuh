// Finds a word's row in an embedding.
#pragma once

#include "core/ptx.cuh"

DEVICE float* row_of(const Table& table, int word, int columns) {
    constexpr int MATRICES = sizeof(table.first_words) / sizeof(int);
    int matrix = 0;
    unroll<MATRICES - 1>([&](int i) { matrix += word >= table.first_words[i + 1]; });
    return table.matrices[matrix] + int64_t(word - table.first_words[matrix]) * columns;
}
