//! Residual and bottleneck blocks, as separate layers and as the fused kernel.

use gcnn::{Device, Gate};

use super::support::{Design, Platform, Setup, Specimen};
use super::{Case, cases};

pub(super) fn cases() -> Vec<Case> {
    let mut all = cases![
        residual_layers,
        two_layer_blocks,
        bottlenecks,
        fused_blocks_in_a_row,
        fused_block_of_few_tokens,
        inner_result_with_a_second_reader,
    ];
    for (gate, inputs, inner, taps, width) in [
        (Gate::Glu, 200, 128, 5, 200),
        (Gate::Glu, 70, 256, 5, 300),
        (Gate::Gtu, 130, 128, 16, 33),
        (Gate::Bilinear, 64, 128, 2, 64),
        (Gate::Gtu, 40, 256, 1, 40),
    ] {
        let name = format!("fused_{gate:?}_{inputs}_{inner}x{taps}_{width}").to_lowercase();
        all.push(Case::new(name, move |platform| {
            let mut design = Design::new(50, &[]);
            let x = design.embed(inputs);
            design.block(x, &bottleneck(inner, taps, width), gate);
            let mut specimen = Specimen::new(design);
            if gate == Gate::Bilinear {
                // Three layers raise activations to the eighth power, and with them what bf16 rounds off a logit.
                let gains = specimen.parameters.iter_mut().filter(|(name, _)| name.ends_with("weight_g"));
                for gain in gains.flat_map(|(_, gains)| &mut gains.data) {
                    *gain *= 0.7;
                }
            }
            check_fused_and_not(platform, &specimen, &[126, 1, 3, 150, 20], 1);
        }));
    }
    all
}

fn bottleneck(inner: usize, taps: usize, width: usize) -> [(usize, usize); 3] {
    [(inner, 1), (inner, taps), (width, 1)]
}

fn fused_and_not(platform: &Platform) -> Vec<Setup> {
    let both = |setup: &Setup| [true, false].map(|fused| setup.with(|options| options.fuse_blocks = Some(fused)));
    let mut setups: Vec<Setup> = platform.usual().iter().flat_map(both).collect();
    if platform.is_hopper() {
        // The tile for a few tokens brings the block's kernel for a few, and any other tile the one for many.
        let forced = |tile: &str| setups[0].with(|options| options.variant = Some(tile.into()));
        setups.splice(..1, ["sm90_32x64", "sm90_128x64"].map(forced));
    }
    setups
}

/// Hopper runs `blocks` of the specimen as one kernel each, when it scores and is asked to. Nothing else fuses any.
fn assert_fusions(platform: &Platform, specimen: &Specimen, lengths: &[usize], blocks: usize) {
    let sequences = specimen.sequences(lengths);
    for setup in fused_and_not(platform) {
        let expected = if platform.is_hopper() && setup.0.fuse_blocks == Some(true) { blocks } else { 0 };
        let fused = [false, true].map(|learns| specimen.count_kernels(&setup, &sequences, learns, "bottleneck"));
        assert_eq!(fused, [expected, 0], "{setup}");
    }
}

fn check_fused_and_not(platform: &Platform, specimen: &Specimen, lengths: &[usize], blocks: usize) {
    assert_fusions(platform, specimen, lengths, blocks);
    specimen.check_scores(&fused_and_not(platform), lengths);
}

/// The residuals, dropouts and gates' derivatives all ride in epilogues, and none has a backward kernel of its own.
fn residual_layers(platform: &Platform) {
    let specimen = Specimen::new(Design::typical());
    let sequences = specimen.sequences(&[9]);
    // A GPU also looks up the embedding and gathers the tails' rows with its pointwise kernel. The CPU uses its own once,
    // after it has added up the clusters' gradients.
    let others = if platform.automatic.0.device == Device::Cpu { 1 } else { 2 };
    assert_eq!(specimen.count_kernels(&platform.automatic, &sequences, true, "pointwise"), others);
    for dropout in [0.0, 0.3] {
        specimen.check(platform.usual(), &[140, 2, 130], dropout);
    }
}

fn two_layer_blocks(platform: &Platform) {
    let mut design = Design::new(60, &[30]);
    let x = design.embed(30);
    let x = design.block(x, &[(45, 3), (45, 3)], Gate::Glu);
    design.block(x, &[(45, 2), (45, 5)], Gate::Glu);
    Specimen::new(design).check(platform.usual(), &[75, 60], 0.1);
}

fn bottlenecks(platform: &Platform) {
    let mut design = Design::new(60, &[30]);
    let x = design.embed(36);
    let x = design.block(x, &bottleneck(12, 5, 36), Gate::Glu);
    design.block(x, &bottleneck(33, 3, 70), Gate::Glu);
    Specimen::new(design).check(platform.usual(), &[150, 4, 110], 0.1);
}

/// Long enough that each block of a small device takes several tiles, whose edges fall inside sequences.
fn fused_blocks_in_a_row(platform: &Platform) {
    let mut design = Design::new(50, &[]);
    let x = design.embed(64);
    let x = design.block(x, &bottleneck(128, 3, 64), Gate::Glu);
    design.block(x, &bottleneck(128, 2, 90), Gate::Glu);
    check_fused_and_not(platform, &Specimen::new(design), &[700, 19, 400], 2);
}

/// This also learns, for which the request to fuse must be ignored.
fn fused_block_of_few_tokens(platform: &Platform) {
    let mut design = Design::new(50, &[]);
    let x = design.embed(48);
    design.block(x, &bottleneck(128, 5, 48), Gate::Glu);
    let specimen = Specimen::new(design);
    assert_fusions(platform, &specimen, &[9, 1], 1);
    specimen.check(&fused_and_not(platform), &[9, 1], 0.1);
}

/// It looks like a bottleneck, but a fused kernel would never store what the later residual reads.
fn inner_result_with_a_second_reader(platform: &Platform) {
    for shared in 0..2 {
        let mut design = Design::new(50, &[]);
        let x = design.embed(128);
        let narrowed = design.conv(x, 128, 1, Gate::Glu);
        let mixed = design.conv(narrowed, 128, 3, Gate::Glu);
        let widened = design.conv(mixed, 128, 1, Gate::Glu);
        let y = design.residual(widened, x, 0.7);
        design.residual(y, [narrowed, mixed][shared], 0.7);
        check_fused_and_not(platform, &Specimen::new(design), &[40], 0);
    }
}
