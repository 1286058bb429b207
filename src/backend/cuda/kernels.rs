//! The embedded kernels, and launches of them. A [`Kernel`] holds its arguments, so none can be launched with
//! another's.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::c_void;
use std::sync::Arc;

use super::abi::*;
use super::blocks::Fusion;
use super::driver::{Boxes, Function, Grid, Module, Stream, TensorMap, tensor_map};
use super::tiles::{MainLoop, ProductKind, Tile};
use crate::backend::profile::{KernelTime, Pass, Work};
use crate::error::Result;

/// The driver reads a fatbin's header in place.
#[repr(C, align(8))]
struct Aligned<Bytes: ?Sized>(Bytes);

/// The compiled form of each file in `kernels/`, by its stem.
static FATBINS: &[(&str, &Aligned<[u8]>)] = include!(concat!(env!("OUT_DIR"), "/fatbins.rs"));

/// What follows a matrix product.
#[derive(Clone, Copy, Debug)]
pub enum Epilogue {
    Activate(ActivateArgs),
    Backprop(BackpropArgs),
    Wgrad(WgradArgs),
    Logits(LogitsArgs),
    LstmForward(LstmForwardArgs),
    LstmBackward(LstmBackwardArgs),
    MuonSymmetric(IterateArgs),
    MuonApply(IterateArgs),
}

#[derive(Clone, Debug)]
pub enum Kernel {
    Product(&'static Tile, Gemm, Epilogue),
    /// The matrices are the input, and the narrow, middle and widening weights.
    Bottleneck(Fusion, BottleneckArgs, [Matrix; 4]),
    PointwiseForward(Source, ActivateArgs),
    PointwiseBackward(Source, BackpropArgs),
    EmbeddingGradient(EmbeddingGradientArgs),
    EmbeddingCatchUp(UpdateArgs, BatchWords),
    /// The direction is `forward` or `backward`.
    Scan(&'static str, ScanArgs),
    CarryRows(CarryArgs),
    CarryWindow(CarryArgs),
    SoftmaxMerge(Box<MergeArgs>),
    SoftmaxLoss(LossArgs),
    /// It rewrites all of the exponentials unless the arguments have `part_scales`.
    SoftmaxGradient(LogitGradientArgs),
    /// The task is `score`, `expect` or `words`.
    NarrowTail(&'static str, NarrowTailArgs),
    /// The same on `wgmma`.
    HopperTail(&'static str, NarrowTailArgs),
    NarrowTailHidden(NarrowTailArgs),
    /// The pass is the name of a kernel in `update.cu`, less its prefix.
    Update(&'static str, UpdateArgs),
    /// The pass is `load` or `store`.
    Muon(&'static str, MuonArgs),
    /// The task is `upload` or `prefetch`.
    Transfer(&'static str, RangeArgs),
    /// The direction is `in` or `out`.
    Exchange(&'static str, ExchangeArgs),
    DescribeSequences(SequencesArgs),
    DescribeTargets(TargetsArgs),
    /// The instruction is `mma` or `wgmma`. The arguments are where the counts go, and the number of turns.
    Peak(&'static str, Address, i32),
}

#[derive(Clone, Debug)]
pub struct Launch {
    pub kernel: Kernel,
    pub grid: Grid,
    /// The launches on other branches that must end first, by their places in the plan.
    pub waits_for: Vec<usize>,
    pub description: KernelTime,
}

impl Epilogue {
    pub fn kind(&self) -> ProductKind {
        match self {
            Epilogue::Activate(args) if args.gate.paired != 0 => ProductKind::ConvForwardGated,
            Epilogue::Activate(_) => ProductKind::ConvForward,
            Epilogue::Backprop(_) => ProductKind::ConvDgrad,
            Epilogue::Wgrad(_) => ProductKind::ConvWgrad,
            Epilogue::Logits(_) => ProductKind::SoftmaxLogits,
            Epilogue::LstmForward(_) => ProductKind::LstmForward,
            Epilogue::LstmBackward(_) => ProductKind::LstmBackward,
            Epilogue::MuonSymmetric(_) => ProductKind::MuonSymmetric,
            Epilogue::MuonApply(_) => ProductKind::MuonApply,
        }
    }

    /// The matrices that TMA stores, in the order of the epilogue's `Output` enum.
    fn tma_outputs(&self) -> [Matrix; 2] {
        let none = Matrix::default();
        match self {
            Epilogue::Activate(args) => [args.plain, args.dropped],
            Epilogue::Backprop(args) => [args.sum, args.preactivation_gradient],
            Epilogue::Logits(args) => [args.exponentials, none],
            Epilogue::MuonSymmetric(args) | Epilogue::MuonApply(args) => [args.result, none],
            Epilogue::Wgrad(_) | Epilogue::LstmForward(_) | Epilogue::LstmBackward(_) => [none; 2],
        }
    }
}

fn pointer<T>(argument: &T) -> *mut c_void {
    std::ptr::from_ref(argument).cast_mut().cast()
}

impl Launch {
    /// A launch outside any plan.
    pub fn alone(kernel: Kernel, blocks: usize) -> Launch {
        let description = KernelTime::new(kernel.name(), "", Pass::Update, Work::default());
        Launch { kernel, grid: blocks.into(), waits_for: Vec::new(), description }
    }
}

impl Kernel {
    pub fn name(&self) -> String {
        let (_, name, _) = self.signature();
        name
    }

    /// The file that defines it, its name, and its arguments but for tensor maps.
    fn signature(&self) -> (&'static str, String, Vec<*mut c_void>) {
        let simple = |file, name: &str, args| (file, name.to_owned(), vec![args]);
        match self {
            Kernel::Product(tile, gemm, epilogue) => {
                let (file, args) = match epilogue {
                    Epilogue::Activate(args) => ("conv_forward", pointer(args)),
                    Epilogue::Backprop(args) => ("conv_dgrad", pointer(args)),
                    Epilogue::Wgrad(args) => ("conv_wgrad", pointer(args)),
                    Epilogue::Logits(args) => ("softmax", pointer(args)),
                    Epilogue::LstmForward(args) => ("lstm", pointer(args)),
                    Epilogue::LstmBackward(args) => ("lstm", pointer(args)),
                    Epilogue::MuonSymmetric(args) | Epilogue::MuonApply(args) => ("muon_products", pointer(args)),
                };
                let (file, stem) = match epilogue.kind() {
                    ProductKind::ConvDgrad if gemm.part_scales != 0 => ("softmax_products", "softmax_dgrad"),
                    ProductKind::ConvWgrad if gemm.part_scales != 0 => ("softmax_products", "softmax_wgrad"),
                    kind => (file, kind.stem()),
                };
                (file, format!("{stem}_{}", tile.name), vec![pointer(gemm), args])
            }
            Kernel::Bottleneck(fusion, args, [.., widen]) => {
                let file = if *fusion == Fusion::Clusters { "bottleneck_cluster" } else { "bottleneck" };
                simple(file, &format!("{file}_{}", widen.columns), pointer(args))
            }
            Kernel::PointwiseForward(source, args) => {
                ("pointwise", "pointwise_forward".into(), vec![pointer(source), pointer(args)])
            }
            Kernel::PointwiseBackward(source, args) => {
                ("pointwise", "pointwise_backward".into(), vec![pointer(source), pointer(args)])
            }
            Kernel::EmbeddingGradient(args) => simple("embedding_gradient", "embedding_gradient", pointer(args)),
            Kernel::EmbeddingCatchUp(args, words) => {
                ("embedding_catch_up", "embedding_catch_up".into(), vec![pointer(args), pointer(words)])
            }
            Kernel::Scan(direction, args) => simple("scan", &format!("scan_{direction}"), pointer(args)),
            Kernel::CarryRows(args) => simple("carry", "carry_rows", pointer(args)),
            Kernel::CarryWindow(args) => simple("carry", "carry_window", pointer(args)),
            Kernel::SoftmaxMerge(args) => simple("softmax", "softmax_merge", pointer::<MergeArgs>(args)),
            Kernel::SoftmaxLoss(args) => simple("softmax", "softmax_loss", pointer(args)),
            Kernel::SoftmaxGradient(args) if args.part_scales != 0 => {
                simple("softmax", "softmax_scales", pointer(args))
            }
            Kernel::SoftmaxGradient(args) => simple("softmax", "softmax_gradient", pointer(args)),
            Kernel::NarrowTail(task, args) => {
                let width = (args.scores.hidden.columns as u32).next_power_of_two();
                simple("narrow_tail", &format!("softmax_tail_{task}_{width}"), pointer(args))
            }
            Kernel::HopperTail(task, args) => {
                simple("narrow_tail_sm90", &format!("softmax_tail_{task}_sm90_128"), pointer(args))
            }
            Kernel::NarrowTailHidden(args) => simple("narrow_tail", "softmax_tail_hidden", pointer(args)),
            Kernel::Update(pass, args) => simple("update", &format!("update_{pass}"), pointer(args)),
            Kernel::Muon(pass, args) => simple("muon", &format!("muon_{pass}"), pointer(args)),
            Kernel::Transfer(task, args) => simple("transfer", &format!("transfer_{task}"), pointer(args)),
            Kernel::Exchange(direction, args) => simple("exchange", &format!("exchange_{direction}"), pointer(args)),
            Kernel::DescribeSequences(args) => simple("describe", "describe_sequences", pointer(args)),
            Kernel::DescribeTargets(args) => simple("describe", "describe_targets", pointer(args)),
            Kernel::Peak(instruction, counts, turns) => {
                ("peak", format!("peak_{instruction}"), vec![pointer(counts), pointer(turns)])
            }
        }
    }

    /// `GemmMaps`, `BottleneckMaps` or `NarrowTailMaps`, which are runs of tensor maps; empty for a kernel without TMA.
    fn tensor_maps(&self) -> Result<Vec<TensorMap>> {
        let load = |matrix: &Matrix| tensor_map(matrix, Boxes::Load);
        match self {
            Kernel::Product(tile, gemm, epilogue) if tile.is_hopper() => {
                let a_boxes = if tile.main_loop == MainLoop::FewTokens { Boxes::ShortLoad } else { Boxes::Load };
                let b_boxes = if tile.columns.is_multiple_of(64) { Boxes::Load } else { Boxes::NarrowLoad };
                let outputs = epilogue.tma_outputs().map(|matrix| tensor_map(&matrix, Boxes::Store));
                [tensor_map(&gemm.a, a_boxes), tensor_map(&gemm.b, b_boxes)].into_iter().chain(outputs).collect()
            }
            Kernel::Bottleneck(_, _, matrices) => matrices.iter().map(load).collect(),
            Kernel::HopperTail(_, args) => [args.scores.hidden, args.scores.words].iter().map(load).collect(),
            Kernel::Product(..)
            | Kernel::PointwiseForward(..)
            | Kernel::PointwiseBackward(..)
            | Kernel::EmbeddingGradient(_)
            | Kernel::EmbeddingCatchUp(..)
            | Kernel::Scan(..)
            | Kernel::CarryRows(_)
            | Kernel::CarryWindow(_)
            | Kernel::SoftmaxMerge(_)
            | Kernel::SoftmaxLoss(_)
            | Kernel::SoftmaxGradient(_)
            | Kernel::NarrowTail(..)
            | Kernel::NarrowTailHidden(_)
            | Kernel::Update(..)
            | Kernel::Transfer(..)
            | Kernel::Exchange(..)
            | Kernel::DescribeSequences(_)
            | Kernel::DescribeTargets(_)
            | Kernel::Peak(..)
            | Kernel::Muon(..) => Ok(Vec::new()),
        }
    }
}

/// Loads each file's module when one of its kernels is first needed.
pub struct Kernels {
    stream: Arc<Stream>,
    modules: HashMap<&'static str, Module>,
    functions: HashMap<String, Function>,
}

/// A launch with everything resolved, so that enqueueing it is one driver call that a capture allows.
pub struct Ready<'a> {
    pub launch: &'a Launch,
    function: Function,
    maps: Vec<TensorMap>,
    arguments: Vec<*mut c_void>,
}

impl Kernels {
    pub fn new(stream: Arc<Stream>) -> Kernels {
        Kernels { stream, modules: HashMap::new(), functions: HashMap::new() }
    }

    pub fn prepare<'a>(&mut self, launches: &'a [Launch]) -> Result<Vec<Ready<'a>>> {
        let prepare = |launch: &'a Launch| {
            let (file, name, arguments) = launch.kernel.signature();
            Ok(Ready { launch, function: self.function(file, name)?, maps: launch.kernel.tensor_maps()?, arguments })
        };
        launches.iter().map(prepare).collect()
    }

    /// The kernels that have been prepared so far.
    pub fn names(&self) -> Vec<String> {
        self.functions.keys().cloned().collect()
    }

    pub fn function(&mut self, file: &'static str, name: String) -> Result<Function> {
        let module = match self.modules.entry(file) {
            Entry::Occupied(loaded) => loaded.into_mut(),
            Entry::Vacant(missing) => {
                let (_, fatbin) = FATBINS.iter().find(|(stem, _)| *stem == file).expect("build.rs compiles every file");
                missing.insert(self.stream.load(&fatbin.0)?)
            }
        };
        Ok(match self.functions.entry(name) {
            Entry::Occupied(found) => *found.get(),
            Entry::Vacant(missing) => {
                let function = self.stream.function(module, missing.key())?;
                *missing.insert(function)
            }
        })
    }
}

impl Ready<'_> {
    /// Without `overlap`, even a dependent launch waits for its turn.
    pub fn enqueue(&self, stream: &Stream, overlap: bool) -> Result<()> {
        let mut arguments = self.arguments.clone();
        // The maps lie together, and are the kernel's last argument.
        if let Some(first_map) = self.maps.first() {
            arguments.push(pointer(first_map));
        }
        let dependent = overlap && self.launch.description.dependent;
        // SAFETY: `Kernel::signature` pairs each kernel with its parameter types, which `self.launch` keeps alive.
        unsafe { stream.launch(self.function, self.launch.grid, &mut arguments, dependent) }
    }
}
