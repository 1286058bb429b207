//! What ptxas made of the kernels. The simulator runs PTX, so it cannot see any of this, and neither can a user's
//! build: the worst news comes as `info`. These need `cuobjdump` on the PATH.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;

/// The build's outputs with this extension.
fn built(extension: &str) -> Vec<PathBuf> {
    let files = std::fs::read_dir(env!("OUT_DIR")).unwrap().map(|entry| entry.unwrap().path());
    let files: Vec<_> = files.filter(|path| path.extension().is_some_and(|own| own == extension)).collect();
    assert!(!env!("GCNN_ARCHITECTURES").is_empty() && !files.is_empty(), "this build has no kernels");
    files
}

fn ptxas_report() -> String {
    built("log").iter().map(|log| std::fs::read_to_string(log).unwrap()).collect()
}

/// The kernels that were compiled for an architecture.
fn kernels_for(architecture: &str) -> BTreeSet<String> {
    let ending = format!("' for '{architecture}'");
    let name = |line: &str| Some(line.split_once("entry function '")?.1.strip_suffix(&ending)?.to_owned());
    ptxas_report().lines().filter_map(name).collect()
}

fn is_hopper(kernel: &str) -> bool {
    kernel.contains("_sm90_") || kernel.contains("bottleneck")
}

fn is_for_few_tokens(kernel: &str) -> bool {
    kernel.contains("_sm90_32x64") || kernel.contains("bottleneck_cluster")
}

/// What in ptxas's report costs speed, each with the kernel that it is about.
fn complaints(report: &str) -> Vec<String> {
    let mut kernel = "";
    let mut found = Vec::new();
    for line in report.lines().map(str::trim) {
        kernel = line.split_once("Compiling entry function ").map_or(kernel, |(_, name)| name);
        let uses_stack =
            line.contains("stack frame") && line != "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads";
        // `setmaxnreg` shares out exactly what three warpgroups of 168 have, and would wait for ever for more.
        let shares_registers = is_hopper(kernel) && !is_for_few_tokens(kernel);
        if uses_stack || (shares_registers && line.contains(": Used ") && !line.contains("Used 168 registers")) {
            found.push(format!("{kernel}: {line}"));
        } else if line.contains("(C75") || line.contains("warning") {
            found.push(line.to_owned());
        }
    }
    found
}

/// Each kernel's name and SASS.
fn disassemble(fatbin: &Path, architecture: &str) -> Vec<(String, String)> {
    let output = Command::new("cuobjdump").args(["-sass", "-arch", architecture]).arg(fatbin).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let text = String::from_utf8(output.stdout).unwrap();
    let kernels = text.split("Function : ").skip(1).map(|kernel| kernel.split_once('\n').unwrap());
    kernels.map(|(name, sass)| (name.trim().to_owned(), sass.to_owned())).collect()
}

/// Whether a tail computes a step's 64 exponentials between the wait for its logits and the wait for its sums.
fn overlaps_exponentials(sass: &str) -> bool {
    let after_logits = sass.split("gsb0, 0x1").skip(1);
    after_logits
        .filter_map(|rest| rest.split_once("WARPGROUP.DEPBAR"))
        .any(|(between, _)| between.matches("MUFU.EX2").count() >= 64)
}

#[test]
fn complaints_are_recognised() {
    let report = "ptxas info : Compiling entry function 'a' for 'sm_80'
        0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads
        ptxas info : Compiling entry function 'b' for 'sm_80'
        40 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads
        ptxas info : (C7515) Potential Performance Loss";
    let found = complaints(report);
    assert_eq!(found.len(), 2);
    assert!(found[0].starts_with("'b'") && found[1].contains("C7515"), "{found:?}");
}

#[test]
#[ignore = "judges the compiler's work, which differs between versions of nvcc"]
fn nothing_spills_and_no_wgmma_is_serialised() {
    let report = ptxas_report();
    assert!(report.matches("stack frame").count() > 100, "ptxas's report has changed its form");
    assert_eq!(complaints(&report), Vec::<String>::new());
}

#[test]
#[ignore = "needs cuobjdump"]
fn each_main_loop_has_its_instructions() {
    let fatbins = built("fatbin");
    for architecture in env!("GCNN_ARCHITECTURES").split(", ") {
        let mut unseen = kernels_for(architecture);
        assert!(unseen.iter().any(|name| name.contains("_sm80_")), "ptxas's report has changed its form");
        for (name, sass) in fatbins.iter().flat_map(|fatbin| disassemble(fatbin, architecture)) {
            unseen.remove(&name);
            let expect = |wanted: &[&str]| {
                wanted
                    .iter()
                    .for_each(|opcode| assert!(sass.contains(opcode), "no {opcode} in {name} for {architecture}"));
            };
            let is_streaming = name.starts_with("softmax_tail") && !name.ends_with("hidden");
            if name.contains("_sm80_") || (is_streaming && !is_hopper(&name)) {
                let on_turing = [" HMMA.1688.F32 ", " LDSM.", " STS.128"];
                expect(if architecture == "sm_75" {
                    &on_turing
                } else {
                    &[" HMMA.16816.F32.BF16", " LDSM.", " LDGSTS."]
                });
            } else if is_hopper(&name) {
                expect(&[
                    " HGMMA.",
                    " UTMALDG.",
                    if is_for_few_tokens(&name) { " UBLKCP.S.S" } else { " USETMAXREG." },
                ]);
                assert_eq!(sass.contains(".MULTICAST"), name.ends_with("multicast"), "{name}");
                if is_for_few_tokens(&name) {
                    assert!(!sass.contains(".GPU") && !sass.contains(" ATOMG"), "{name} joins through global memory");
                } else if is_streaming && !name.contains("score") {
                    assert!(overlaps_exponentials(&sass), "{name} waits for its sums before the exponentials");
                }
                // A serialised wgmma signals after every instruction, and a healthy one only at the end of its stage.
                let signalling = sass.lines().filter(|line| line.contains("HGMMA") && line.contains("gsb0")).count();
                assert!(2 * signalling <= sass.matches(" HGMMA.").count(), "{name} waits for each wgmma");
            }
            if ["conv_forward", "conv_dgrad", "softmax_logits"].iter().any(|stem| name.starts_with(stem)) {
                let stores_by_tma = is_hopper(&name) && !is_for_few_tokens(&name);
                expect(if stores_by_tma { &[" STSM.", " UTMASTG."] } else { &[" STG.E.128"] });
            }
        }
        assert_eq!(unseen, BTreeSet::new(), "no machine code for {architecture}");
    }
}

#[test]
#[ignore = "needs a GPU, or the simulator"]
fn the_doctor_runs_every_kernel_that_the_card_can_launch() {
    let mut options = gcnn::Options::default();
    options.device = gcnn::Device::Cuda(0);
    let mut checks = Vec::new();
    gcnn::doctor::examine(&options, |check| {
        checks.push(check);
        Ok(())
    })
    .unwrap();
    assert!(checks.iter().all(|check| check.ok), "{:#?}", checks.iter().filter(|check| !check.ok).collect::<Vec<_>>());

    let launched: BTreeSet<String> = checks.into_iter().flat_map(|check| check.launched).collect();
    let has = |kernel: &str| launched.iter().any(|name| name.contains(kernel));
    let built_for = match () {
        _ if has("_sm90_") => "sm_90a",
        _ if has("_sm80_128x256") => "sm_80",
        // Cards without room for the large tile have the same kernels as this.
        _ => "sm_75",
    };
    assert_eq!(launched, kernels_for(built_for));
}
