//! Estimates how long a product takes on each tile. It is a function of shapes alone, never of timing, so the same
//! batch always gives the same bits.

use super::tiles::{Form, MAX_CLUSTER_BLOCKS, MainLoop, ProductKind, TICKETS, Tile};

// These describe an H100's SM, from NVIDIA's published rates and published GEMM timings. Other cards have similar
// ratios.
const MULTIPLY_ADDS_PER_CYCLE: f64 = 2048.0;
const L2_BYTES_PER_CYCLE: f64 = 48.0;
const INSTRUCTIONS_PER_CYCLE: f64 = 4.0;
/// A trip to memory and back.
const LATENCY_CYCLES: f64 = 1000.0;
/// A copy into another block's shared memory, and what each such copy adds for the block that sums them.
const CLUSTER_LATENCY_CYCLES: f64 = 500.0;
const CLUSTER_PARTIAL_CYCLES: f64 = 100.0;
/// The time from one of Hopper's large blocks leaving an SM to the first product of the next.
const RESTART_CYCLES: f64 = 3000.0;
/// What a fork and a join cost: neither can be a dependent launch.
const FORK_CYCLES: f64 = 6000.0;
/// A launch that is shorter than this is mostly the wait for its start and its end.
const BRIEF_CYCLES: f64 = 4.0 * FORK_CYCLES;

/// An epilogue's unit of work: 16 rows of 32 columns.
const FRAGMENT_VALUES: f64 = 512.0;
/// One warp adds all the partial sums, so more would only lengthen that.
const MAX_SPLITS: usize = 16;
const MAX_WARPS_PER_BLOCK: usize = 8;

/// A product's padded size. The reduction is `reductions` runs of `depth`, and the result `results` of `columns`:
/// taps multiply the one or the other.
#[derive(Clone, Copy, Debug)]
pub struct Problem {
    pub kind: ProductKind,
    /// Whether it is part of a training step, whose forward epilogues also drop out and keep what they saw.
    pub learns: bool,
    pub rows: usize,
    pub columns: usize,
    pub results: usize,
    pub depth: usize,
    pub reductions: usize,
}

/// A problem on one tile, in cycles.
#[derive(Clone, Copy, Debug)]
pub struct Estimate {
    blocks: usize,
    is_persistent: bool,
    /// The time of one job among many that an SM runs in a row.
    job: f64,
    /// The time of one job from its start to its end.
    lone_job: f64,
    /// The time to add up one tile's splits.
    join: f64,
    splits: usize,
}

impl Problem {
    pub fn form(&self) -> Form {
        self.kind.form()
    }

    pub fn tiles(&self, tile: &Tile) -> usize {
        self.rows.div_ceil(tile.rows) * self.columns.div_ceil(tile.columns) * self.results
    }

    pub fn steps(&self, tile: &Tile) -> usize {
        self.depth.div_ceil(tile.depth) * self.reductions
    }

    /// Between how many blocks the reduction can be split, if at most `max_rows` rows will be live.
    pub fn most_splits(&self, tile: &Tile, max_rows: usize) -> usize {
        if tile.main_loop == MainLoop::FewTokens {
            return self.steps(tile).clamp(1, MAX_CLUSTER_BLOCKS);
        }
        let warps = Problem { rows: max_rows, ..*self }.tiles(tile) * tile.blocks() * MAX_WARPS_PER_BLOCK;
        if warps <= TICKETS { (self.steps(tile) / 2).clamp(1, MAX_SPLITS) } else { 1 }
    }

    /// An epilogue is bound by its instructions or by its traffic. The instructions are a fragment's, roughly, on the
    /// path through the SASS that a gated residual layer takes; the bytes are each accumulator's.
    fn epilogue_cycles_per_value(&self) -> f64 {
        let (instructions, bytes) = match (self.kind, self.learns) {
            (ProductKind::ConvForward, _) => (70.0, 2.0),
            (ProductKind::ConvForwardGated, false) => (100.0, 2.0),
            (ProductKind::ConvForwardGated, true) => (190.0, 5.0),
            (ProductKind::ConvDgrad, _) => (440.0, 12.0),
            (ProductKind::ConvWgrad, _) => (20.0, 4.0),
            (ProductKind::SoftmaxLogits, false) => (130.0, 0.0),
            (ProductKind::SoftmaxLogits, true) => (160.0, 2.0),
            (ProductKind::LstmForward, false) => (250.0, 5.0),
            (ProductKind::LstmForward, true) => (300.0, 8.0),
            (ProductKind::LstmBackward, _) => (1200.0, 30.0),
            (ProductKind::MuonSymmetric | ProductKind::MuonApply, _) => (100.0, 5.0),
        };
        f64::max(instructions / INSTRUCTIONS_PER_CYCLE / FRAGMENT_VALUES, bytes / L2_BYTES_PER_CYCLE)
    }

    pub fn estimate(&self, tile: &Tile, splits: usize) -> Estimate {
        let block_rows = tile.rows / tile.blocks();
        let area = (block_rows * tile.columns) as f64;
        let multiplying = area * tile.depth as f64 / (MULTIPLY_ADDS_PER_CYCLE * tile.efficiency);
        // The blocks of a cluster share the loads of B.
        let loaded_values = (block_rows + tile.columns / tile.blocks()) * tile.depth;
        let loading = (2 * loaded_values) as f64 / L2_BYTES_PER_CYCLE;
        let main_loop = self.steps(tile).div_ceil(splits) as f64 * multiplying.max(loading);
        // An SM that takes many tiles gets its share of the narrower last ones.
        let mean_width = tile.issued_columns(self.columns) as f64 / self.columns.next_multiple_of(tile.columns) as f64;

        let partial = 4.0 * area / L2_BYTES_PER_CYCLE;
        let (leaving, join) = match (splits, tile.main_loop == MainLoop::FewTokens) {
            (1, _) => (0.0, 0.0),
            (_, true) => (CLUSTER_LATENCY_CYCLES, CLUSTER_PARTIAL_CYCLES * splits as f64),
            (_, false) => (partial + LATENCY_CYCLES, partial * splits as f64),
        };
        let epilogue = area * self.epilogue_cycles_per_value() + leaving;
        let job = match tile.main_loop {
            MainLoop::Portable | MainLoop::PingPong | MainLoop::FewTokens => main_loop.max(epilogue),
            MainLoop::PortableLarge | MainLoop::Cooperative | MainLoop::Multicast => {
                mean_width * (main_loop + epilogue)
            }
        };
        // Only the kernel for a few tokens has its first weights on the way before it starts.
        let start = if tile.main_loop == MainLoop::FewTokens { 0.0 } else { LATENCY_CYCLES };
        Estimate {
            blocks: self.tiles(tile) * splits * tile.blocks(),
            is_persistent: tile.is_persistent(),
            job,
            lone_job: start + main_loop + epilogue,
            join,
            splits,
        }
    }
}

impl Estimate {
    /// How long the busiest SM works.
    pub fn cycles(&self, sm_count: usize) -> f64 {
        let waves = self.blocks.div_ceil(sm_count).max(1);
        // Every tile is joined once, so a split that still takes several waves pays for several joins.
        (waves - 1) as f64 * self.job + self.lone_job + self.join * waves.div_ceil(self.splits) as f64
    }

    pub fn is_brief(&self, sm_count: usize) -> bool {
        self.cycles(sm_count) < BRIEF_CYCLES
    }

    /// Whether `second` ends sooner if it starts on the SMs that this one's last wave leaves idle. It must then give
    /// each job a block of its own, so that the SMs that are free first take more of them.
    pub fn gains_from_company(&self, second: &Estimate, sm_count: usize) -> bool {
        let alone = self.cycles(sm_count);
        let idle_sms = self.blocks.next_multiple_of(sm_count) - self.blocks;
        let idle_from = if self.blocks < sm_count { 0.0 } else { alone - self.job };
        let second_job = if second.is_persistent { second.lone_job + RESTART_CYCLES } else { second.job };
        let second_job = second_job + second.join / second.splits as f64;

        // Two groups of SMs, each with the time when it is next free.
        let mut groups = [(idle_sms, idle_from), (sm_count - idle_sms, alone)];
        let mut waiting = second.blocks;
        while waiting > 0 {
            let [(first_sms, first_free_at), (_, second_free_at)] = groups;
            let next = if first_sms == 0 || second_free_at < first_free_at { 1 } else { 0 };
            let (sms, free_at) = &mut groups[next];
            waiting = waiting.saturating_sub(*sms);
            *free_at += second_job;
        }
        let [(_, first_ends_at), (_, second_ends_at)] = groups;
        let together = first_ends_at.max(second_ends_at);
        together + FORK_CYCLES < alone + second.cycles(sm_count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn persistent(blocks: usize, job: f64) -> Estimate {
        Estimate { blocks, is_persistent: true, job, lone_job: job, join: 0.0, splits: 1 }
    }

    #[test]
    fn company_pays_only_where_a_last_wave_is_long_and_partly_empty() {
        let short_jobs = persistent(1000, 100_000.0);
        assert!(persistent(150, 500_000.0).gains_from_company(&short_jobs, 100));
        assert!(!persistent(200, 500_000.0).gains_from_company(&short_jobs, 100));
        assert!(!persistent(150, 5000.0).gains_from_company(&persistent(1000, 1000.0), 100));
        assert!(persistent(40, 50_000.0).gains_from_company(&persistent(40, 50_000.0), 100));
    }
}
