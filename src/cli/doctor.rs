//! `gcnn doctor`: reports the build and the devices, and checks every kernel.

use serde::Serialize;

use super::device::HardwareArgs;
use super::output::Output;
use crate::backend::{DeviceInfo, Options};
use crate::doctor::{Check, Survey, examine};
use crate::error::{Error, Result};

const EXAMPLES: &str = "\
Every kernel variant is compared with the CPU backend in f32, and the CPU's own with its plain kernels. The exit status
is 0 if all agree, whether or not there is a GPU.

Examples:
  gcnn doctor                  the CPU and every GPU
  gcnn doctor --device cuda    the first GPU, which must exist";

/// Report the build and the devices, and check every kernel
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    #[command(flatten)]
    device: HardwareArgs,
}

#[derive(Serialize)]
struct Report<'a> {
    ok: bool,
    #[serde(flatten)]
    survey: &'a Survey,
    kernels: &'a [Check],
    advice: &'a [String],
}

pub(super) fn run(args: Args, output: &mut Output) -> Result<()> {
    let options = args.device.options();
    let survey = Survey::take(options.threads)?;
    // Lines go out at once, so that the last one shows how far a kernel that hangs has let it get.
    let mut print = |line: String| if output.json { Ok(()) } else { output.line(line).and_then(|()| output.flush()) };
    print(describe_survey(&survey))?;

    let mut checks = Vec::new();
    for device in survey.chosen(options.device) {
        examine(&Options { device, ..options.clone() }, |check| {
            print(describe_check(&check))?;
            checks.push(check);
            Ok(())
        })?;
    }

    let (advice, failed) = (survey.advice(&checks), checks.iter().filter(|check| !check.ok).count());
    let summary = match checks.len() {
        0 => "\nOnly the plain CPU kernels run here, and they are what others are checked against.".to_owned(),
        count => format!("\n{} of {count} checks passed.", count - failed),
    };
    let report = Report { ok: failed == 0, survey: &survey, kernels: &checks, advice: &advice };
    output.result(&report, [&[summary][..], &advice].concat().join("\n"))?;
    if report.ok { Ok(()) } else { Err(Error::Device(format!("{failed} of {} checks failed", checks.len()))) }
}

fn describe_survey(survey: &Survey) -> String {
    let kernels = match survey.architectures {
        "" => "no CUDA kernels".to_owned(),
        list => format!("CUDA kernels for {list}"),
    };
    let mut lines = vec![format!("{:8}gcnn {}, {kernels}", "build", survey.version)];
    let driver = survey.devices.iter().find_map(|info| info.driver.as_ref());
    lines.extend(driver.map(|version| format!("{:8}CUDA {version}", "driver")));
    for DeviceInfo { device, name, precision, kernels, .. } in &survey.devices {
        lines.push(format!("{device:8}{name}, {precision}, {kernels} kernels"));
    }
    lines.extend(survey.no_gpu.as_ref().map(|reason| format!("{:8}none: {reason}", "GPU")));
    lines.join("\n") + "\n"
}

fn describe_check(check: &Check) -> String {
    let Check { name, device, error, tolerance, ok, failure, .. } = check;
    let result = failure.clone().unwrap_or_else(|| format!("error {error:.1e} of {tolerance:.0e} allowed"));
    format!("{:8}{device:8}{name:40}{result}", if *ok { "ok" } else { "FAILED" })
}
