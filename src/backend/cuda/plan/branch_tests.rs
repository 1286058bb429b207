//! The simulator runs one kernel at a time, so it would not see two branches share memory. These tests do.

use std::collections::BTreeSet;
use std::ops::Range;

use super::tests::{batch, network};
use super::{Context, NOWHERE, plan};
use crate::backend::Optimizer;
use crate::backend::cuda::abi::{ActivateArgs, Address, BackpropArgs, Matrix};
use crate::backend::cuda::blocks::Blocks;
use crate::backend::cuda::kernels::{Epilogue, Kernel, Launch};
use crate::backend::cuda::layout::{Layout, Task};
use crate::backend::cuda::packing::Packing;
use crate::backend::cuda::parameters::Addresses;
use crate::backend::cuda::stacks::Stacks;
use crate::backend::cuda::states::StateLayout;
use crate::backend::cuda::target::Target;

const GRADIENTS: Address = 1 << 40;
const TICKETS: Address = 2 << 40;

/// What a launch reads and writes, at least, of the arena, the gradients and the tickets.
#[derive(Default)]
struct Accesses {
    reads: Vec<Range<Address>>,
    writes: Vec<Range<Address>>,
}

impl Accesses {
    fn of(kernel: &Kernel) -> Accesses {
        let mut all = Accesses::default();
        match kernel {
            Kernel::Product(_, gemm, epilogue) => {
                all.matrices(&[gemm.a, gemm.b], &[]);
                all.arrays(&[gemm.part_scales], &[gemm.partials, gemm.tickets]);
                match epilogue {
                    Epilogue::Activate(args) => all.activate(args),
                    Epilogue::Backprop(args) => all.backprop(args),
                    Epilogue::Wgrad(args) => all.arrays(&[], &[args.weights, args.bias]),
                    Epilogue::Logits(args) => {
                        all.arrays(&[], &[args.exponentials.data, args.parts, args.target_logits])
                    }
                    Epilogue::LstmForward(args) => {
                        all.matrices(&[], &[args.preactivations, args.next_state, args.output])
                    }
                    Epilogue::LstmBackward(args) => all.matrices(&[args.output_gradient], &[args.preactivations]),
                    Epilogue::MuonSymmetric(args) | Epilogue::MuonApply(args) => {
                        all.matrices(&[args.addend], &[args.result])
                    }
                }
            }
            Kernel::Bottleneck(_, args, matrices) => {
                all.matrices(matrices, &[]);
                all.activate(&args.widen);
            }
            Kernel::PointwiseForward(source, args) => {
                all.matrices(&[source.matrix], &[]);
                all.activate(args);
            }
            Kernel::PointwiseBackward(source, args) => {
                all.matrices(&[source.matrix], &[]);
                all.backprop(args);
            }
            Kernel::EmbeddingGradient(args) => all.arrays(&[args.gradient.data], &args.table_gradient.matrices),
            Kernel::Scan(_, args) => {
                all.matrices(&[args.preactivations, args.output_gradient], &[args.preactivation_gradient]);
                all.arrays(&[], &[args.memories, args.chain.runs]);
                all.activate(&args.output);
            }
            Kernel::CarryRows(args) | Kernel::CarryWindow(args) => all.matrices(&[], &[args.matrix, args.window]),
            Kernel::SoftmaxMerge(args) => {
                args.clusters.iter().for_each(|each| all.arrays(&[each.parts], &[each.log_sums]))
            }
            Kernel::SoftmaxGradient(args) => {
                all.arrays(&[args.scores.parts], &[args.exponentials.data, args.part_scales])
            }
            Kernel::NarrowTail(_, args) | Kernel::HopperTail(_, args) | Kernel::NarrowTailHidden(args) => {
                all.matrices(&[args.scores.hidden], &[args.hidden_gradient]);
                all.arrays(&[], &[args.scores.parts, args.expectations, args.word_gradients]);
            }
            // These keep to an embedding's gradient, or to what no branch touches.
            Kernel::Update("clear", _)
            | Kernel::EmbeddingCatchUp(..)
            | Kernel::SoftmaxLoss(_)
            | Kernel::Transfer(..) => {}
            Kernel::Exchange(..) | Kernel::Peak(..) | Kernel::DescribeSequences(_) | Kernel::DescribeTargets(_) => {
                unreachable!("only operations have these, and they have no branches")
            }
            // These must run alone.
            Kernel::Update(..) | Kernel::Muon(..) => all.writes.push(1..Address::MAX),
        }
        all.reads.retain(|range| range.start != 0);
        all.writes.retain(|range| range.start != 0);
        all
    }

    fn matrices(&mut self, read: &[Matrix], written: &[Matrix]) {
        let range = |matrix: &Matrix| matrix.data..matrix.data + matrix.bytes() as u64;
        self.reads.extend(read.iter().map(range));
        self.writes.extend(written.iter().map(range));
    }

    fn arrays(&mut self, read: &[Address], written: &[Address]) {
        self.reads.extend(read.iter().map(|&start| start..start + 4));
        self.writes.extend(written.iter().map(|&start| start..start + 4));
    }

    fn activate(&mut self, args: &ActivateArgs) {
        self.matrices(&[args.skip], &[args.plain, args.dropped, args.preactivations]);
    }

    fn backprop(&mut self, args: &BackpropArgs) {
        self.matrices(&[args.addend, args.preactivations], &[args.sum, args.preactivation_gradient]);
    }

    fn spoil(&self, other: &Accesses) -> bool {
        let overlaps = |own: &Range<Address>| {
            other.reads.iter().chain(&other.writes).any(|theirs| own.start < theirs.end && theirs.start < own.end)
        };
        self.writes.iter().any(overlaps)
    }
}

/// For each launch, all that have ended before it does its work.
fn predecessors(launches: &[Launch]) -> Vec<BTreeSet<usize>> {
    let mut before: Vec<BTreeSet<usize>> = Vec::new();
    for (index, launch) in launches.iter().enumerate() {
        let in_front = (0..index).rfind(|&other| launches[other].description.branch == launch.description.branch);
        let direct = launch.waits_for.iter().copied().chain(in_front);
        before.push(direct.flat_map(|other| before[other].iter().copied().chain([other])).collect());
    }
    before
}

fn launches(preset: &str, sequences: usize, target: &Target, task: Task) -> Vec<Launch> {
    let network = &network(preset);
    let layout =
        Layout::new(network, target, &Blocks::new(network, target), &batch(network, sequences, 20), task, false);
    let packing = &Packing::new(network);
    let context = Context {
        network,
        packing,
        states: &StateLayout::new(network),
        target,
        stacks: &Stacks::new(network, packing, 0, 1),
        addresses: Addresses { gradients: GRADIENTS, tickets: TICKETS, packed: 3 << 40, ..Addresses::default() },
        mailbox: None,
        lists_candidates: false,
    };
    plan(context, &layout, NOWHERE).launches
}

const MUON: Task = Task::Learn { dropout: true, accumulate: false, update: Some(Optimizer::Muon) };

#[test]
fn launches_that_may_run_side_by_side_leave_each_others_memory_alone() {
    let cases = [("gcnn-14", 10, MUON), ("gcnn-14", 400, MUON), ("ptb-fast", 100, MUON), ("lstm-small", 20, MUON)];
    for (preset, sequences, task) in cases.into_iter().chain([("gcnn-8b", 2, Task::Score)]) {
        for hopper in [true, false] {
            let launches =
                launches(preset, sequences, &Target { hopper, branches: Some(true), ..Target::h100() }, task);
            let accesses: Vec<_> = launches.iter().map(|launch| Accesses::of(&launch.kernel)).collect();
            let before = predecessors(&launches);
            assert_eq!(before[launches.len() - 1].len(), launches.len() - 1, "{preset}: a branch is never joined");
            let mut compared = 0;
            for (later, ended) in before.iter().enumerate() {
                for earlier in (0..later).filter(|earlier| !ended.contains(earlier)) {
                    let [first, second] = [earlier, later].map(|index| &accesses[index]);
                    let descriptions = [earlier, later].map(|index| &launches[index].description);
                    assert!(!first.spoil(second) && !second.spoil(first), "{preset}: {descriptions:#?}");
                    compared += 1;
                }
            }
            assert!(compared > 0, "{preset}");
        }
    }
}

/// A fork that follows a join must not wait for the forks beside it, and no dgrad for a small model's wgrads.
#[test]
fn a_small_models_longest_chain_has_no_wgrad_and_one_stack() {
    let launches = launches("ptb-fast", 100, &Target::h100(), MUON);
    let before = predecessors(&launches);
    let longest_chain = |stem: &str| {
        let mut lengths: Vec<usize> = Vec::new();
        for (launch, ended) in launches.iter().zip(&before) {
            let own = usize::from(launch.description.kernel.starts_with(stem));
            lengths.push(own + ended.iter().map(|&other| lengths[other]).max().unwrap_or(0));
        }
        lengths[launches.len() - 1]
    };
    assert_eq!(longest_chain("muon"), 17);
    assert!(longest_chain("conv_wgrad") <= 3, "{}", longest_chain("conv_wgrad"));
}
