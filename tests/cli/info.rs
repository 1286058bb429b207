use crate::scratch::Scratch;

#[test]
fn a_preset_is_counted_on_its_benchmarks_vocabulary() {
    let info = Scratch::new().run("info small --json").record();
    let embedding = 10_000 * 128;
    let entry = 256 * (128 + 2);
    let layer = 512 * (4 * 256 + 2);
    let softmax = 2001 * 256 + 64 * 256 + 8000 * 64;
    assert_eq!(info["parameters"], embedding + entry + 4 * layer + softmax);
    assert_eq!(info["context"], 13);
    assert!(Scratch::new().run("info lstm-2048 --json").record()["context"].is_null());
    assert!(Scratch::new().run("info GCNN-8B").succeeded().stdout.contains("25 tokens"));
}

#[test]
fn shape_flags_change_the_preset() {
    let softmax = 2001 * 64 + 16 * 64 + 8000 * 16;
    let info = Scratch::new().run("info --lstm 64 --json").record();
    assert_eq!(info["parameters"], 10_000 * 128 + 4 * 64 * (128 + 64 + 2) + softmax);
    assert_eq!(Scratch::new().run("info ptb --gate relu --json").record()["gate"], "relu");
}

#[test]
fn anything_else_is_refused_with_the_presets_names() {
    let scratch = Scratch::new();
    scratch.run("info gcnn-15").refused("does not exist, and is none of the presets tiny, small, ptb, ptb-fast");
    scratch.run("info .").refused("neither a model nor a prepared folder");
    scratch.run("info").misused("required");
}
