//! `gcnn doctor`: reports the build and the devices, and checks every kernel.

use gcnn::doctor::{Check, Survey, examine};
use gcnn::{DeviceInfo, Error, Result};
use serde::Serialize;

use crate::cli::output::Output;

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
    device: gcnn::Options,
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
    let mut options = args.device.clone();
    let survey = Survey::take(options.threads)?;
    // Lines go out at once, so that the last one shows how far a kernel that hangs has let it get.
    let mut print = |line: String| if output.json { Ok(()) } else { output.line(line).and_then(|()| output.flush()) };
    print(describe_survey(&survey))?;

    let mut checks: Vec<Check> = Vec::new();
    for device in survey.chosen(options.device) {
        if checks.last().is_some_and(|check| check.is_fatal) {
            break;
        }
        options.device = device;
        examine(&options, |check| {
            print(describe_check(&check))?;
            checks.push(check);
            Ok(())
        })?;
    }

    let advice = advise(&survey, &checks);
    let failed = checks.iter().filter(|check| !check.ok).count();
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
    format!("{:8}{device:8}{name:44}{result}", if *ok { "ok" } else { "FAILED" })
}

/// Says what to do about each finding.
fn advise(survey: &Survey, checks: &[Check]) -> Vec<String> {
    let mut advice = Vec::new();
    if !survey.optimized {
        advice.push("This is a debug build, which is slow. Build with `cargo build --release`.".to_owned());
    }
    if survey.architectures.is_empty() {
        advice.push(
            "gcnn will run on the CPU. To use an NVIDIA GPU, install the CUDA toolkit (12 or 13) and build again \
                 with NVCC set to its nvcc, or with that on the PATH and GCNN_REQUIRE_CUDA=1."
                .to_owned(),
        );
    } else if survey.no_gpu.is_some() {
        advice.push(
            "gcnn will run on the CPU. A GPU needs compute capability 7.5 or later and a driver as new as the \
                 toolkit of this build. Check that `nvidia-smi` lists it and that CUDA_VISIBLE_DEVICES does not hide \
                 it; a container needs `--gpus all`."
                .to_owned(),
        );
    }
    for DeviceInfo { device, .. } in &survey.devices {
        let failed: Vec<&Check> = checks.iter().filter(|check| !check.ok && check.device == *device).collect();
        let remedy = match failed.iter().any(|check| check.is_portable) {
            _ if failed.is_empty() => continue,
            false => "Use `--kernels portable`, which avoids those kernels",
            true => "If `nvidia-smi` shows that its memory is free, use another device or `--device cpu`",
        };
        let count = failed.len();
        advice.push(format!("{count} of the checks failed on {device}. {remedy}, and report this output as a bug."));
    }
    if checks.iter().any(|check| check.is_fatal) {
        advice.push("The last check left CUDA unusable in this process, so the rest were not run.".to_owned());
    }
    advice
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn advice_follows_the_findings() {
        let mut survey = Survey::take(None).unwrap();
        let mut gpu = survey.devices[0].clone();
        gpu.device = "cuda:0".into();
        survey = Survey { architectures: "sm_80", optimized: true, devices: vec![gpu], no_gpu: None, ..survey };
        let check = |is_portable, ok| Check {
            name: String::new(),
            device: "cuda:0".to_owned(),
            error: 0.0,
            tolerance: 0.0,
            ok,
            failure: None,
            launched: Vec::new(),
            is_fatal: false,
            is_portable,
        };
        let advice = |survey: &Survey, checks: &[Check]| advise(survey, checks).join("\n");
        assert_eq!(advice(&survey, &[check(true, true), check(false, true)]), "");
        assert!(advice(&survey, &[check(true, true), check(false, false)]).contains("--kernels portable"));
        assert!(advice(&survey, &[check(true, false), check(false, false)]).contains("--device cpu"));
        survey.no_gpu = Some("no driver".into());
        assert!(advice(&survey, &[]).contains("nvidia-smi"));
        survey.architectures = "";
        // Without a variable that build.rs watches, building again would do nothing.
        assert!(["nvcc", "GCNN_REQUIRE_CUDA=1"].iter().all(|part| advice(&survey, &[]).contains(part)));
    }
}
