// The distinct words of a batch, which the host has sorted.
#pragma once

#include "core/ptx.cuh"

DEVICE int word_at(const BatchWords& words, int index) {
    return words.inputs[words.sorted_rows[words.word_starts[index]]];
}
