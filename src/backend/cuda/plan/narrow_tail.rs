//! Tails that are narrow enough to do without logits; `kernels/narrow_tail.cuh` says how.

use super::cluster::ClusterPlan;
use super::planner::{Planner, traffic};
use crate::backend::cuda::abi::NarrowTailArgs;
use crate::backend::cuda::kernels::Kernel;
use crate::backend::cuda::parts::{KEPT_ROWS, Parts};
use crate::backend::cuda::target::{HOPPER_TAIL, PORTABLE_TAIL};
use crate::backend::profile::{Pass, Variants, Work};
use crate::backend::tuning::Choice;
use crate::tensor::Field;

pub(super) const MAX_NARROW_WIDTH: usize = 128;
/// One warp of the portable kernel takes this many rows. It then only has to read the words, and leaves room on its SM
/// for the other clusters' blocks.
const FEW_ROWS: usize = 32;

/// One of the three streaming kernels, with its variant.
struct Streaming {
    task: &'static str,
    uses_wgmma: bool,
    variants: Variants,
}

impl Streaming {
    /// The rows of one step.
    fn streamed_rows(&self) -> usize {
        if self.uses_wgmma { 128 } else { 64 }
    }
}

/// This follows the portable kernels' launch bounds.
fn blocks_per_sm(width: usize, learns: bool) -> usize {
    match (width, learns) {
        (..=64, false) => 4,
        (..=32, true) => 3,
        _ => 2,
    }
}

impl Planner<'_> {
    pub(super) fn narrow_logits(&mut self, cluster: &mut ClusterPlan) -> NarrowTailArgs {
        let learns = self.shape.task.learns();
        let entries = self.context.network.weights[cluster.weights].width;
        let sm_count = self.context.target.sm_count;
        let columns = cluster.scores.hidden.columns as usize;
        let streaming = self.choose_streaming(if learns { "expect" } else { "score" }, cluster);

        let steps = entries.div_ceil(streaming.streamed_rows());
        let tiles = cluster.rows.capacity.div_ceil(KEPT_ROWS);
        let blocks = if streaming.uses_wgmma { sm_count } else { sm_count * blocks_per_sm(columns, learns) };
        // Each wave takes memory for its jobs' results, far more in training, so only a tail of many rows gets many.
        let wave_limit = if learns { 4 } else { 8 };
        let most_waves = if streaming.uses_wgmma { (tiles / 8).clamp(1, wave_limit) } else { 1 };
        let parts = Parts::Spread { blocks, steps, most_waves };
        self.set_parts(cluster, parts);
        let expectation_bytes = if learns { 4 * columns } else { 0 };
        let mut expectations = 0;
        if learns {
            expectations = self.scratch_bytes(expectation_bytes * parts.capacity(cluster.rows.capacity));
        }
        let args = NarrowTailArgs {
            scores: cluster.scores,
            settings: self.settings(),
            entries: entries as i32,
            expectations,
            word_gradients: if learns { self.matrix_gradient(cluster.weights) } else { 0 },
            sm_count: sm_count as i32,
            accumulate: self.accumulates().into(),
            ..NarrowTailArgs::default()
        };

        let live = cluster.rows.live;
        let products = if learns { 2 } else { 1 };
        let mut work = self.streaming_work(cluster, &streaming, [products; 2], live, entries);
        work.issued_bytes += (live * parts.count(live) * (8 + expectation_bytes)) as u64;
        let most_jobs = blocks.clamp(tiles, tiles * steps);
        self.launch_streaming(cluster, streaming, args, most_jobs, Pass::Forward, work);
        args
    }

    pub(super) fn narrow_backward(&mut self, cluster: &ClusterPlan, args: NarrowTailArgs) {
        let ClusterPlan { weights, rows, .. } = *cluster;
        let words = args.entries as usize;
        let columns = args.scores.hidden.columns as usize;
        let expectations = 4 * columns * rows.tokens * self.io.parts[cluster.index].count(rows.live);
        let work = traffic(2 * columns * rows.tokens, 2 * columns * rows.live + expectations);
        let grid = self.grid(rows.capacity, 64);
        self.push(Kernel::NarrowTailHidden(args), grid, Some(weights), Pass::Dgrad, work);

        // One of its two products computes the probabilities again.
        let streaming = self.choose_streaming("words", cluster);
        let mut work = self.streaming_work(cluster, &streaming, [1, 2], words, rows.live);
        work += traffic(4 * self.context.network.weights[weights].len(Field::Matrix), 4 * words * columns);
        self.launch_streaming(cluster, streaming, args, words.div_ceil(KEPT_ROWS), Pass::Wgrad, work);
    }

    /// Below a width of 96 the exponentials take longer than the products, and `wgmma` would gain nothing.
    fn choose_streaming(&self, task: &'static str, cluster: &ClusterPlan) -> Streaming {
        let target = self.context.target;
        let key = self.key(&format!("softmax_tail_{task}"), cluster.weights, cluster.rows);
        let has_wgmma = target.hopper && cluster.scores.hidden.columns > 64;
        let forced = target.forced_tile.map(|tile| tile.is_hopper());
        let tuned = target.tuned(&key).map(|choice| choice.variant == HOPPER_TAIL);
        let uses_wgmma = has_wgmma && forced.or(tuned).unwrap_or(cluster.rows.capacity > FEW_ROWS);

        let choice =
            |wgmma: bool| Choice { variant: if wgmma { HOPPER_TAIL } else { PORTABLE_TAIL }.into(), splits: 1 };
        let candidates = if has_wgmma { vec![choice(false), choice(true)] } else { vec![choice(false)] };
        Streaming { task, uses_wgmma, variants: Variants { key, chosen: choice(uses_wgmma), candidates } }
    }

    fn launch_streaming(
        &mut self,
        cluster: &ClusterPlan,
        Streaming { task, uses_wgmma, variants }: Streaming,
        args: NarrowTailArgs,
        most_jobs: usize,
        pass: Pass,
        work: Work,
    ) {
        let (kernel, blocks) = if uses_wgmma {
            (Kernel::HopperTail(task, args), self.grid(most_jobs, 1))
        } else {
            (Kernel::NarrowTail(task, args), most_jobs)
        };
        let description = self.push(kernel, blocks, Some(cluster.weights), pass, work);
        description.variants = Some(variants);
    }

    /// `needed` and `issued` count products, and `kept` and `streamed` the rows of the two matrices.
    fn streaming_work(
        &self,
        cluster: &ClusterPlan,
        streaming: &Streaming,
        [needed, issued]: [usize; 2],
        kept: usize,
        streamed: usize,
    ) -> Work {
        let weights = &self.context.network.weights[cluster.weights];
        let tokens = cluster.rows.tokens;
        let columns = cluster.scores.hidden.columns as usize;
        // Only the portable kernel's warps skip their rows of a tile.
        let kept = kept.next_multiple_of(if streaming.uses_wgmma { KEPT_ROWS } else { FEW_ROWS });
        let streamed = streamed.next_multiple_of(streaming.streamed_rows());
        Work {
            flops: 2 * (needed * tokens * weights.len(Field::Matrix)) as u64,
            issued_flops: 2 * (issued * kept * streamed * columns.next_power_of_two()) as u64,
            bytes: 2 * ((tokens + weights.width) * weights.inputs) as u64,
            issued_bytes: 2 * ((kept + kept.div_ceil(KEPT_ROWS) * streamed) * columns) as u64,
        }
    }
}
