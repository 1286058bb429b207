//! The kernels at the sizes of the presets: the one table that `gcnn bench kernel` and `cargo bench` share.

use super::{Cluster, Kernel};
use crate::tape::Gate;

/// Those of one kind are consecutive, and the first of each gives the command's defaults. A CPU gets less work.
pub fn cases(is_cpu: bool) -> Vec<Kernel> {
    let (rows, parameters) = if is_cpu { (1024, 23_000_000) } else { (8192, 229_000_000) };
    let conv = |rows, inputs, width, taps| Kernel::Conv { rows, inputs, width, taps, gate: Gate::Glu };
    let tail = |width, words| Kernel::Softmax { rows: rows / 8, width, words, cluster: Cluster::Tail };
    vec![
        // GCNN-14's usual and last layers, GCNN-9's, the last of GCNN-14B, and a sentence.
        conv(rows, 850, 850, 4),
        conv(rows, 1024, 2048, 4),
        conv(rows, 807, 807, 4),
        conv(rows, 1024, 4096, 1),
        conv(21, 850, 850, 4),
        // The scan and a hidden matrix of `wikitext-103`, and the same of `ptb-fast`.
        Kernel::Scan { rows: 15_000, width: 512 },
        Kernel::Scan { rows: 2048, width: 80 },
        Kernel::Muon { inputs: 2048, width: 1536 },
        Kernel::Muon { inputs: 320, width: 240 },
        // GCNN-8B's blocks.
        Kernel::Bottleneck { rows: 15_000, width: 512, inner: 128, taps: 5 },
        Kernel::Bottleneck { rows: 15_000, width: 512, inner: 256, taps: 5 },
        // GCNN-14's clusters. A tail gets a small share of the rows.
        Kernel::Softmax { rows, width: 2048, words: 10_003, cluster: Cluster::Head },
        tail(512, 10_000),
        tail(128, 180_000),
        tail(32, 67_735),
        // The paper's LSTM, on many sentences and on one.
        Kernel::Lstm { rows: rows / 16, steps: 20, width: 2048 },
        Kernel::Lstm { rows: 1, steps: 20, width: 2048 },
        Kernel::Update { parameters },
    ]
}
