use crate::scratch::Scratch;

#[test]
fn a_machine_without_a_gpu_is_healthy_and_is_told_why() {
    let report = Scratch::new().run("doctor --json").record();
    assert_eq!(report["ok"], true);
    assert!(report["no_gpu"].is_string(), "{report}");
    assert!(report["advice"].to_string().contains("will run on the CPU"), "{report}");

    let checks = report["kernels"].as_array().unwrap();
    let fastest = report["devices"][0]["kernels"].as_str().unwrap();
    for probe in ["convolution", "tail of width 128", "lstm", "muon update", "carried states"] {
        let check = checks.iter().find(|check| check["name"] == format!("{fastest} {probe}"));
        assert_eq!(check.is_some(), fastest != "plain", "{probe} in {report}");
    }
    for check in checks {
        let limit = if check["name"].as_str().unwrap().starts_with("amx") { 0.1 } else { 5e-3 };
        assert!(check["error"].as_f64().unwrap() < limit, "{check}");
    }
    assert!(!checks.iter().any(|check| check["name"].as_str().unwrap().starts_with("plain")), "{report}");
}

#[test]
fn the_text_names_the_build_and_the_devices() {
    let text = Scratch::new().run("doctor").succeeded().stdout;
    for start in ["build   gcnn ", "cpu     ", "GPU     none: "] {
        assert!(text.lines().any(|line| line.starts_with(start)), "{start:?} in {text}");
    }
}

#[test]
fn a_gpu_that_is_asked_for_must_exist() {
    let scratch = Scratch::new();
    let reason = scratch.run("doctor --json --device cpu").record()["no_gpu"].as_str().unwrap().to_owned();
    scratch.run("doctor --device cuda").refused(&reason);
}
