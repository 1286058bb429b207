//! `gcnn bench kernel`: times one kernel at the user's sizes, and checks its result.

use clap::builder::RangedU64ValueParser;
use gcnn::bench::agreement::{Outcome, reference_options, tolerance};
use gcnn::bench::kernel::{Amount, Cluster, Kernel, Rig};
use gcnn::bench::{KernelTime, Pass, Timing, probe};
use gcnn::{DeviceInfo, Engine, Error, Gate, Options, Result};
use serde::Serialize;
use serde_json::json;

use super::with_setting;
use crate::cli::device::{DeviceArgs, announce_without_table};
use crate::cli::errors::ensure;
use crate::cli::output::{Output, note};

const MAX_REPEATS: u64 = 100_000;
const MAX_SWEEP: usize = 10_000;

const EXAMPLES: &str = "\
Each size takes a list, and every combination is timed. Rates count true widths, without padding. The error is against
the CPU backend in f32: of the worst log-probability for the forward pass, and otherwise relative, of the worst piece
of a gradient or an update. On the CPU, --precision auto is the fastest format of each variant.

Examples:
  gcnn bench kernel conv --rows 8192,32768 --pass forward,dgrad,wgrad --variant all
  gcnn bench kernel scan --width 128,512 --pass forward,dgrad
  gcnn bench kernel bottleneck --inner 128,256
  gcnn bench kernel softmax --cluster tail --rows 600 --width 128 --words 180000
  ncu --profile-from-start off gcnn bench kernel conv --once";

/// Time one kernel, and check its result
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    #[command(subcommand)]
    kernel: Sweep,
}

#[derive(clap::Subcommand)]
enum Sweep {
    /// A causal convolution with its bias and gate
    Conv {
        /// Tokens
        #[arg(long, value_name = "N,…", value_delimiter = ',', default_value = "8192")]
        rows: Vec<usize>,
        /// Input channels
        #[arg(long, value_name = "N,…", value_delimiter = ',', default_value = "850")]
        inputs: Vec<usize>,
        /// Output channels, after the gate
        #[arg(long, value_name = "N,…", value_delimiter = ',', default_value = "850")]
        width: Vec<usize>,
        /// Positions read, the current one included
        #[arg(long, value_name = "N,…", value_delimiter = ',', default_value = "4")]
        taps: Vec<usize>,
        /// The unit
        #[arg(long, value_enum, default_value_t)]
        gate: Gate,
        #[command(flatten)]
        settings: Settings,
    },
    /// The scan of a GLU that remembers, over one sequence
    Scan {
        /// Tokens
        #[arg(long, value_name = "N,…", value_delimiter = ',', default_value = "15000")]
        rows: Vec<usize>,
        /// Channels, after the gate
        #[arg(long, value_name = "N,…", value_delimiter = ',', default_value = "512")]
        width: Vec<usize>,
        #[command(flatten)]
        settings: Settings,
    },
    /// A residual bottleneck block, as three layers and, where it can be, as one kernel
    Bottleneck {
        /// Tokens
        #[arg(long, value_name = "N,…", value_delimiter = ',', default_value = "15000")]
        rows: Vec<usize>,
        /// Channels of the input and the output
        #[arg(long, value_name = "N,…", value_delimiter = ',', default_value = "512")]
        width: Vec<usize>,
        /// Channels inside
        #[arg(long, value_name = "N,…", value_delimiter = ',', default_value = "128")]
        inner: Vec<usize>,
        /// Positions that the middle layer reads
        #[arg(long, value_name = "N,…", value_delimiter = ',', default_value = "5")]
        taps: Vec<usize>,
        #[command(flatten)]
        settings: Settings,
    },
    /// One cluster of the softmax, with its loss
    Softmax {
        /// Tokens
        #[arg(long, value_name = "N,…", value_delimiter = ',', default_value = "8192")]
        rows: Vec<usize>,
        /// Channels that the words are scored from
        #[arg(long, value_name = "N,…", value_delimiter = ',', default_value = "2048")]
        width: Vec<usize>,
        /// Words in the cluster
        #[arg(long, value_name = "N,…", value_delimiter = ',', default_value = "10000")]
        words: Vec<usize>,
        /// The kind of cluster
        #[arg(long, value_enum, default_value = "head")]
        cluster: Cluster,
        #[command(flatten)]
        settings: Settings,
    },
    /// The gradient's norm, the Nesterov step and repacking, counted as 24 bytes a parameter
    Update {
        /// Half of them in weight-normalised convolutions
        #[arg(long, value_name = "N,…", value_delimiter = ',', default_value = "50000000")]
        parameters: Vec<usize>,
        #[command(flatten)]
        settings: Settings,
    },
}

#[derive(clap::Args)]
struct Settings {
    /// The passes to time; forward is scoring's [default: forward]
    #[arg(long = "pass", value_name = "P,…", value_enum, value_delimiter = ',')]
    passes: Vec<Pass>,
    /// A GPU's tile or a CPU's instruction set, as `gcnn doctor` lists them; or auto, or all
    #[arg(long = "variant", value_name = "V,…", value_delimiter = ',', default_value = "auto")]
    variants: Vec<String>,
    /// Runs to time; a GPU times them together, up to five times over
    #[arg(long, value_name = "N", default_value_t = 10, value_parser = RangedU64ValueParser::<usize>::new().range(1..=MAX_REPEATS))]
    repeats: usize,
    /// Launch it once between the calls that start and stop a profiler
    #[arg(long, conflicts_with = "repeats")]
    once: bool,
    #[command(flatten)]
    device: DeviceArgs,
}

#[derive(Serialize)]
struct Row<'a> {
    bench: &'static str,
    #[serde(flatten)]
    kernel: Kernel,
    /// The update has none.
    pass: Option<Pass>,
    variant: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    fused: Option<bool>,
    seconds: f64,
    spread: Option<f64>,
    #[serde(flatten)]
    rate: Rate,
    error: f64,
    ok: bool,
    launches: Vec<&'a str>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Rate {
    Tflops(f64),
    Gbps(f64),
}

pub(super) fn run(args: Args, output: &mut Output) -> Result<()> {
    let (kernels, settings) = args.kernel.expand()?;
    kernels.iter().try_for_each(|kernel| kernel.network().map(drop))?;
    let passes = settings.passes(kernels[0])?;
    let options = settings.device.options();
    let engine = probe(&options)?;
    let variants = settings.variants(&engine)?;
    announce_without_table(engine.device());

    let reference = reference_options(engine.device(), options.threads);
    let repeats = if settings.once { 0 } else { settings.repeats };
    let mut wrong = 0;
    for kernel in kernels {
        if !output.json {
            output.line(format_args!("{}: {kernel}", kernel.name()))?;
        }
        for &pass in &passes {
            let expected = Rig::expected(kernel, pass, &reference)?;
            let is_block = matches!(kernel, Kernel::Bottleneck { .. });
            let separate = variants.iter().map(|variant| (variant.clone(), is_block.then_some(false)));
            let fused = (is_block && pass == Pass::Forward).then_some((None, Some(true)));
            for (variant, fuse_blocks) in separate.chain(fused) {
                let mut options = options.clone();
                options.variant = variant;
                options.fuse_blocks = fuse_blocks;
                wrong += usize::from(!measure(kernel, pass, &options, repeats, &expected, output)?);
            }
        }
    }
    let problem =
        format!("{wrong} of the results differ from the CPU backend's by more than rounding; run gcnn doctor");
    if wrong == 0 { Ok(()) } else { Err(Error::Device(problem)) }
}

/// Prints one row, and returns false if the result is wrong.
fn measure(
    kernel: Kernel,
    pass: Pass,
    options: &Options,
    repeats: usize,
    expected: &Outcome,
    output: &mut Output,
) -> Result<bool> {
    let mut rig = Rig::new(kernel, options)?;
    if options.fuse_blocks == Some(true) && !rig.fuses_blocks()? {
        note("no fused kernel: it needs an sm_90 GPU with its own kernels, and an inner width of 128 or 256");
        return Ok(true);
    }
    let error = rig.outcome(pass)?.error(expected);
    let (launches, timing) = rig.time(pass, repeats)?;
    let chosen = launches.iter().filter_map(|launch| Some(launch.variants.as_ref()?.chosen.variant.as_str()));
    let mut tiles = chosen.filter(|&variant| rig.engine.variants().contains(&variant));
    if let Some(variant) = options.variant.as_deref().filter(|&variant| tiles.any(|tile| tile != variant)) {
        note(format!("{variant} is for {} only", if pass == Pass::Forward { "gradients" } else { "the forward pass" }));
        return Ok(true);
    }
    let row = Row::new(kernel, pass, options, &launches, timing, error, rig.engine.device());
    output.result(&with_setting(json!(row), rig.engine.device()), row.text())?;
    output.flush()?;
    Ok(row.ok)
}

impl Sweep {
    fn expand(self) -> Result<(Vec<Kernel>, Settings)> {
        Ok(match self {
            Sweep::Conv { rows, inputs, width, taps, gate, settings } => {
                let kernel = |[rows, inputs, width, taps]: [usize; 4]| Kernel::Conv { rows, inputs, width, taps, gate };
                (combinations([rows, inputs, width, taps])?.map(kernel).collect(), settings)
            }
            Sweep::Scan { rows, width, settings } => {
                (combinations([rows, width])?.map(|[rows, width]| Kernel::Scan { rows, width }).collect(), settings)
            }
            Sweep::Bottleneck { rows, width, inner, taps, settings } => {
                let kernel = |[rows, width, inner, taps]: [usize; 4]| Kernel::Bottleneck { rows, width, inner, taps };
                (combinations([rows, width, inner, taps])?.map(kernel).collect(), settings)
            }
            Sweep::Softmax { rows, width, words, cluster, settings } => {
                let kernel = |[rows, width, words]: [usize; 3]| Kernel::Softmax { rows, width, words, cluster };
                (combinations([rows, width, words])?.map(kernel).collect(), settings)
            }
            Sweep::Update { parameters, settings } => {
                (combinations([parameters])?.map(|[parameters]| Kernel::Update { parameters }).collect(), settings)
            }
        })
    }
}

/// Every choice of one value from each list; the last list varies fastest.
fn combinations<const N: usize>(lists: [Vec<usize>; N]) -> Result<impl Iterator<Item = [usize; N]>> {
    let count = lists.iter().fold(1usize, |count, list| count.saturating_mul(list.len()));
    ensure!(count <= MAX_SWEEP, "these lists make {count} combinations, and the limit is {MAX_SWEEP}");
    Ok((0..count).map(move |index| {
        let mut stride = count;
        lists.each_ref().map(|list| {
            stride /= list.len();
            list[index / stride % list.len()]
        })
    }))
}

impl Settings {
    fn passes(&self, kernel: Kernel) -> Result<Vec<Pass>> {
        if let Kernel::Update { .. } = kernel {
            ensure!(self.passes.is_empty(), "--pass does not apply to the update, which has only one");
            return Ok(vec![Pass::Update]);
        }
        Ok(if self.passes.is_empty() { vec![Pass::Forward] } else { self.passes.clone() })
    }

    /// `None` leaves the choice to the backend.
    fn variants(&self, engine: &Engine) -> Result<Vec<Option<String>>> {
        let known = engine.variants();
        let mut chosen = Vec::new();
        for name in &self.variants {
            match name.as_str() {
                "auto" => chosen.push(None),
                "all" => chosen.extend(known.iter().map(|&name| Some(name.to_owned()))),
                name => {
                    let device = &engine.device().device;
                    let list = known.join(", ");
                    ensure!(
                        known.contains(&name),
                        "{name:?} is not a variant on {device}: use auto, all or one of {list}"
                    );
                    chosen.push(Some(name.to_owned()));
                }
            }
        }
        Ok(chosen)
    }
}

impl<'a> Row<'a> {
    fn new(
        kernel: Kernel,
        pass: Pass,
        options: &'a Options,
        launches: &'a [KernelTime],
        timing: Timing,
        error: f64,
        device: &DeviceInfo,
    ) -> Row<'a> {
        let Timing { median: seconds, spread, .. } = timing;
        let mut names: Vec<&str> = launches.iter().map(|launch| launch.kernel.as_str()).collect();
        names.dedup();
        let traffic = Amount::Bytes(launches.iter().map(|launch| launch.work.bytes).sum());
        Row {
            bench: "kernel",
            kernel,
            pass: (pass != Pass::Update).then_some(pass),
            variant: if options.fuse_blocks == Some(true) {
                "fused"
            } else {
                options.variant.as_deref().unwrap_or("auto")
            },
            fused: options.fuse_blocks,
            seconds,
            spread,
            rate: match kernel.amount().unwrap_or(traffic) {
                Amount::Flops(flops) => Rate::Tflops(flops as f64 / seconds / 1e12),
                Amount::Bytes(bytes) => Rate::Gbps(bytes as f64 / seconds / 1e9),
            },
            error,
            ok: error <= tolerance(device),
            launches: names,
        }
    }

    fn text(&self) -> String {
        let Row { variant, error, .. } = self;
        let pass = self.pass.unwrap_or(Pass::Update);
        let rate = match self.rate {
            Rate::Tflops(rate) => format!("{rate:8.3} TFLOP/s"),
            Rate::Gbps(rate) => format!("{rate:8.1} GB/s"),
        };
        let microseconds = self.seconds * 1e6;
        let launches = self.launches.join(" + ");
        let verdict = if self.ok { "" } else { " WRONG" };
        let spread = self.spread.map(|share| format!("spread {:.1}%", 100.0 * share)).unwrap_or_default();
        format!(
            "  {pass:8}{variant:23}{microseconds:11.1} µs {rate}  {spread:12}  error {error:.1e}{verdict}  {launches}"
        )
    }
}
