//! `gcnn bench kernel`: times kernels at the user's sizes, and checks their results.

use clap::builder::PossibleValuesParser;
use gcnn::bench::agreement::reference_options;
use gcnn::bench::kernel::{Cluster, Kernel, Rig, SIZE_NAMES, cases};
use gcnn::bench::{Pass, peak, probe};
use gcnn::{Engine, Error, Gate, Options, Precision, Result};

use super::measuring::{Measuring, MeasuringArgs};
use crate::cli::device::{DeviceArgs, announce_without_table};
use crate::cli::errors::ensure;
use crate::cli::output::{Output, note};

const MAX_SWEEP: usize = 10_000;
const ALL: &str = "presets";

const EXAMPLES: &str = "\
Kernels, and their sizes:
  conv        a causal convolution with its bias and gate: --rows, --inputs, --width, --taps, --gate
  scan        the scan of a GLU that remembers, over one sequence: --rows, --width
  bottleneck  a residual block, as three layers and, where it can be, as one kernel: --rows, --width, --inner, --taps
  softmax     one cluster of the softmax, with its loss: --rows, --width, --words, --cluster
  lstm        the steps of an LSTM layer: --rows, --steps, --width
  muon        Muon's orthogonalisation of one matrix: --inputs, --width
  update      the gradient's norm, the Nesterov step and repacking: --parameters
  presets     each of them, at the sizes that the presets have

Each size takes a list, and every combination is timed. A size that is not given is a preset's.

Examples:
  gcnn bench kernel conv --width 128,256,512 --precision f32,int16 --beside pytorch --out conv
  gcnn bench kernel conv --rows 8192,32768 --pass forward,dgrad,wgrad --variant all
  gcnn bench kernel softmax --cluster tail --rows 600 --width 128 --words 180000
  ncu --profile-from-start off gcnn bench kernel conv --once";

/// Time kernels alone, and check their results
#[derive(clap::Args)]
#[command(after_help = EXAMPLES, mut_arg("seconds", |arg| arg.default_value("1")))]
pub(super) struct Args {
    /// The kernel
    #[arg(value_parser = names())]
    kernel: String,
    /// Tokens, or an LSTM's sequences
    #[arg(long, visible_alias = "tokens", value_name = "N,…", value_delimiter = ',')]
    rows: Vec<usize>,
    /// Tokens in each of an LSTM's sequences
    #[arg(long, value_name = "N,…", value_delimiter = ',')]
    steps: Vec<usize>,
    /// Input channels [default: the width, if that is given]
    #[arg(long, value_name = "N,…", value_delimiter = ',')]
    inputs: Vec<usize>,
    /// Output channels after the gate, or those that a softmax reads
    #[arg(long, value_name = "N,…", value_delimiter = ',')]
    width: Vec<usize>,
    /// Channels inside a block
    #[arg(long, value_name = "N,…", value_delimiter = ',')]
    inner: Vec<usize>,
    /// Positions read, the current one included
    #[arg(long, value_name = "N,…", value_delimiter = ',')]
    taps: Vec<usize>,
    /// Words in a cluster
    #[arg(long, value_name = "N,…", value_delimiter = ',')]
    words: Vec<usize>,
    /// Parameters to update, half of them in weight-normalised convolutions
    #[arg(long, value_name = "N,…", value_delimiter = ',')]
    parameters: Vec<usize>,
    /// A convolution's unit [default: glu]
    #[arg(long, value_enum)]
    gate: Option<Gate>,
    /// The kind of cluster [default: head]
    #[arg(long, value_enum)]
    cluster: Option<Cluster>,
    /// The passes to time; forward is scoring's [default: forward; for presets, all]
    #[arg(long = "pass", value_name = "P,…", value_enum, value_delimiter = ',')]
    passes: Vec<Pass>,
    /// A GPU's tile or a CPU's instruction set, as `gcnn doctor` lists them; or auto, or all
    #[arg(long = "variant", value_name = "V,…", value_delimiter = ',', default_value = "auto")]
    variants: Vec<String>,
    /// Launch it once between the calls that start and stop a profiler
    #[arg(long, conflicts_with_all = ["repeats", "warmup"])]
    once: bool,
    #[command(flatten)]
    measuring: MeasuringArgs,
    #[command(flatten)]
    device: SweptDevice,
}

/// The usual flags of a device, but `--precision` takes a list.
struct SweptDevice {
    args: DeviceArgs,
    precisions: Vec<Precision>,
}

impl clap::Args for SweptDevice {
    fn augment_args(command: clap::Command) -> clap::Command {
        DeviceArgs::augment_args(command).mut_arg("precision", |arg| arg.value_delimiter(',').value_name("FORMAT,…"))
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        SweptDevice::augment_args(command)
    }
}

impl clap::FromArgMatches for SweptDevice {
    fn from_arg_matches(matches: &clap::ArgMatches) -> Result<SweptDevice, clap::Error> {
        let precisions = matches.get_many("precision").into_iter().flatten().copied().collect();
        Ok(SweptDevice { args: DeviceArgs::from_arg_matches(matches)?, precisions })
    }

    fn update_from_arg_matches(&mut self, matches: &clap::ArgMatches) -> Result<(), clap::Error> {
        SweptDevice::from_arg_matches(matches).map(|updated| *self = updated)
    }
}

fn names() -> PossibleValuesParser {
    let mut names: Vec<&str> = cases(true).into_iter().map(Kernel::name).chain([ALL]).collect();
    names.dedup();
    names.into()
}

pub(super) fn run(mut args: Args, output: &mut Output) -> Result<()> {
    if args.once {
        (args.measuring.repeats, args.measuring.warmup) = (Some(1), Some(0));
    }
    let mut formats = Vec::new();
    for &precision in &args.device.precisions {
        let mut options = args.device.args.options();
        options.precision = precision;
        formats.push((probe(&options)?, options));
    }
    let (engine, options) = &formats[0];
    let device = engine.device();
    ensure!(formats.iter().all(|(other, _)| other.device().device == device.device), "a GPU has only one --precision");
    let (work, variants) = (args.work(device.device == "cpu")?, args.variants(engine)?);
    let mut measuring = Measuring::new(&args.measuring, output)?;
    announce_without_table(device);

    let mut peers = measuring.start_peers(device)?;
    let mut peaks = Vec::new();
    let mut wrong = 0;
    let measure = |(kernel, pass): (Kernel, Pass)| {
        note(format_args!("{} {pass}: {kernel}", kernel.name()));
        let expected = Rig::expected(kernel, pass, &reference_options(device, options.threads))?;
        let mut rigs = rigs(kernel, pass, formats.iter().map(|(_, options)| options), &variants)?;
        for rig in &mut rigs {
            let mut in_format = options.clone();
            in_format.precision = rig.engine.precision();
            if peaks.iter().all(|&(precision, _)| precision != in_format.precision) {
                peaks.push((in_format.precision, peak(&in_format, measuring.peak_seconds())?));
            }
            let &(_, peak) = peaks.iter().find(|(precision, _)| *precision == in_format.precision).expect("just added");
            wrong += usize::from(!rig.check(&expected, peak)?);
            rig.graph_launches = usize::from(!args.once);
        }
        let Some(first) = rigs.first_mut() else { return Ok(()) };
        measuring.assign(&mut peers, first, Rig::assignment)?;
        let records = measuring.time(&mut rigs, &mut peers)?;
        measuring.add(records)
    };
    let outcome = work.into_iter().try_for_each(measure);
    measuring.finish("kernel", outcome)?;
    let problem = format!("{wrong} of the results differ from the CPU's by more than rounding; run gcnn doctor");
    if wrong == 0 { Ok(()) } else { Err(Error::Device(problem)) }
}

/// Each variant in each format, and a block's fused kernel, as far as the device has them.
fn rigs<'a>(
    kernel: Kernel,
    pass: Pass,
    formats: impl Iterator<Item = &'a Options>,
    variants: &[Option<String>],
) -> Result<Vec<Rig>> {
    let is_block = matches!(kernel, Kernel::Bottleneck { .. });
    let mut rigs = Vec::new();
    for options in formats {
        let separate = variants.iter().map(|variant| (variant.clone(), is_block.then_some(false)));
        let fused = (is_block && pass == Pass::Forward).then_some((None, Some(true)));
        for (variant, fuse_blocks) in separate.chain(fused) {
            let mut options = options.clone();
            (options.variant, options.fuse_blocks) = (variant, fuse_blocks);
            let mut rig = Rig::new(kernel, pass, &options)?;
            match (rig.is_as_asked()?, options.variant) {
                (true, _) => rigs.push(rig),
                (false, Some(tile)) => note(format_args!("{tile} has no {pass} kernel")),
                (false, None) => note("no fused kernel: it needs Hopper's kernels, and an inner width of 128 or 256"),
            }
        }
    }
    Ok(rigs)
}

impl Args {
    /// Every pass of every combination of sizes. The last size varies fastest.
    fn work(&self, is_cpu: bool) -> Result<Vec<(Kernel, Pass)>> {
        let mut kernels = cases(is_cpu);
        if self.kernel != ALL {
            kernels.retain(|kernel| kernel.name() == self.kernel);
            kernels.truncate(1);
        }
        let inapplicable = |flag: &str| Error::Invalid(format!("--{flag} does not apply to `{}`", self.kernel));
        match (&mut kernels[..], self.gate, self.cluster) {
            (_, None, None) => {}
            ([Kernel::Conv { gate, .. }], Some(given), None) => *gate = given,
            ([Kernel::Softmax { cluster, .. }], None, Some(given)) => *cluster = given,
            ([Kernel::Conv { .. }], ..) | (_, None, _) => return Err(inapplicable("cluster")),
            _ => return Err(inapplicable("gate")),
        }

        let Args { rows, steps, inputs, width, inner, taps, words, parameters, .. } = self;
        let lists = SIZE_NAMES.into_iter().zip([rows, steps, inputs, width, inner, taps, words, parameters]);
        for (name, values) in lists.filter(|(_, values)| !values.is_empty()) {
            if self.kernel == ALL || kernels[0].sizes().iter().all(|&(own, _)| own != name) {
                return Err(inapplicable(name));
            }
            ensure!(kernels.len() * values.len() <= MAX_SWEEP, "these lists make more than {MAX_SWEEP} combinations");
            let sets = |size: &str| size == name || (name == "width" && size == "inputs" && inputs.is_empty());
            let with = |mut kernel: Kernel, value: usize| {
                kernel.sizes().into_iter().filter(|(size, _)| sets(size)).for_each(|(_, size)| *size = value);
                kernel
            };
            kernels = kernels.iter().flat_map(|&kernel| values.iter().map(move |&value| with(kernel, value))).collect();
        }
        kernels.iter().try_for_each(|kernel| kernel.network().map(drop))?;

        let own = kernels[0].passes();
        if let Some(pass) = self.passes.iter().find(|pass| self.kernel != ALL && !own.contains(pass)) {
            return Err(inapplicable(&format!("pass {pass}")));
        }
        let is_wanted = |pass: &Pass| match &self.passes[..] {
            [] => self.kernel == ALL || *pass == own[0],
            passes => passes.contains(pass),
        };
        let passes = |kernel: Kernel| kernel.passes().iter().copied().filter(is_wanted).map(move |pass| (kernel, pass));
        Ok(kernels.into_iter().flat_map(passes).collect())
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
                    let (device, list) = (&engine.device().device, known.join(", "));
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
