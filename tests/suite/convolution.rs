//! The convolution in all three passes: gates, taps, widths and tiles.

use gcnn::Gate;

use super::support::{Design, GATES, Platform, Random, Specimen};
use super::{Case, cases};

pub(super) fn cases() -> Vec<Case> {
    let mut all = cases![
        without_weight_norm,
        saturated_gates,
        all_gates_on_every_variant,
        many_tiles_on_every_variant,
        few_tokens_on_every_variant,
        few_tokens_at_every_depth,
        last_tile_of_192_on_every_variant,
        long_reduction_over_tokens,
    ];
    all.extend(GATES.map(|g| Case::new(format!("gate_{g:?}").to_lowercase(), move |platform| gate(platform, g))));
    for group in [[1, 6, 11, 16], [2, 7, 12, 13], [3, 8, 9, 14], [4, 5, 10, 15]] {
        let name = format!("taps_{}", group.map(|taps| taps.to_string()).join("_"));
        all.push(Case::new(name, move |platform| taps(platform, group)));
    }
    for chain in [[1, 12, 33], [12, 1, 12], [33, 130, 31], [300, 65, 129], [32, 128, 64]] {
        let name = format!("widths_{}", chain.map(|width| width.to_string()).join("_"));
        all.push(Case::new(name, move |platform| widths(platform, chain)));
    }
    for (inputs, width, taps) in [(807, 807, 1), (850, 850, 4), (96, 4096, 1)] {
        let name = format!("paper_width_{width}");
        all.push(Case::new(name, move |platform| paper_width(platform, inputs, width, taps)));
    }
    all.extend((1..=4).map(|seed| Case::new(format!("random_shape_{seed}"), move |platform| random(platform, seed))));
    all
}

/// The gate's derivative rides in another kernel's epilogue: once a convolution's, and once the softmax's.
fn gate(platform: &Platform, gate: Gate) {
    let mut design = Design::new(50, &[]);
    let layer = |design: &mut Design, taps| {
        if gate == Gate::Relu {
            return design.exact_relu(20, 37, taps);
        }
        let x = design.embed(20);
        design.conv(x, 37, taps, gate)
    };
    let first = layer(&mut design, 3);
    let dropped = design.dropout(first);
    let skip = design.conv(dropped, 37, 2, Gate::Linear);
    let last = layer(&mut design, 2);
    design.residual(last, skip, 0.6);
    Specimen::new(design).check(platform.usual(), &[90, 3, 47], 0.2);
}

fn taps(platform: &Platform, group: [usize; 4]) {
    let mut design = Design::new(40, &[]);
    let mut x = design.embed(20);
    for taps in group {
        x = design.block(x, &[(20, taps)], Gate::Glu);
    }
    Specimen::new(design).check(platform.usual(), &[70, 1, 15, 16, 17, 2], 0.0);
}

fn widths(platform: &Platform, [embedding, first, second]: [usize; 3]) {
    let mut design = Design::new(45, &[]);
    let x = design.embed(embedding);
    let x = design.conv(x, first, 3, Gate::Glu);
    design.conv(x, second, 4, Gate::Glu);
    Specimen::new(design).check(platform.usual(), &[100, 31], 0.0);
}

fn paper_width(platform: &Platform, inputs: usize, width: usize, taps: usize) {
    let mut design = Design::new(30, &[]);
    let x = design.embed(inputs);
    let x = design.conv(x, width, taps, Gate::Glu);
    design.conv(x, 40, 1, Gate::Glu);
    Specimen::new(design).check(platform.usual(), &[17, 5], 0.0);
}

fn random(platform: &Platform, seed: u64) {
    let mut random = Random::new(seed + 100);
    let vocab_size = random.pick(40..200);
    let mut design = Design::new(vocab_size, &[random.pick(5..vocab_size - 5)]);
    let mut x = design.embed(random.pick(8..100));
    for _ in 0..2 {
        let gate = [Gate::Glu, Gate::Gtu, Gate::Tanh, Gate::Linear][random.pick(0..4)];
        x = design.block(x, &[(random.pick(16..150), random.pick(1..7))], gate);
    }
    let lengths: Vec<usize> = (0..5).map(|_| random.pick(1..70)).collect();
    Specimen::new(design).check(platform.usual(), &lengths, 0.1);
}

fn without_weight_norm(platform: &Platform) {
    let mut design = Design::new(70, &[]);
    design.weight_norm = false;
    let x = design.embed(21);
    design.block(x, &[(35, 3)], Gate::Glu);
    Specimen::new(design).check(platform.usual(), &[60, 9], 0.0);
}

/// Exponentials of ±200 overflow f32, which must not turn a sigmoid, a tanh or their slopes into NaN.
fn saturated_gates(platform: &Platform) {
    let mut design = Design::new(40, &[]);
    let x = design.embed(16);
    design.conv(x, 40, 2, Gate::Gtu);
    let mut specimen = Specimen::new(design);
    let biases = &mut specimen.parameters.get_mut("conv1.bias").unwrap().data;
    for (channel, bias) in [(3, 200.0), (4, -200.0), (45, 200.0), (46, -200.0)] {
        biases[channel] = bias;
    }
    specimen.check(platform.usual(), &[50], 0.0);
}

fn all_gates_on_every_variant(platform: &Platform) {
    let mut design = Design::new(40, &[]);
    let mut x = design.exact_relu(12, 40, 2);
    for gate in GATES.into_iter().filter(|&gate| gate != Gate::Relu) {
        x = design.block(x, &[(40, 2)], gate);
    }
    Specimen::new(design).check(&platform.variants, &[80, 1, 33], 0.1);
}

/// In every pass, each block of a small device takes several tiles, and each tile more steps than there are stages.
fn many_tiles_on_every_variant(platform: &Platform) {
    let mut design = Design::new(40, &[]);
    let x = design.embed(270);
    design.block(x, &[(270, 2)], Gate::Glu);
    Specimen::new(design).check(&platform.variants, &[300, 7, 230], 0.2);
}

/// One tile of rows and a long reduction, which a GPU splits between blocks.
fn few_tokens_on_every_variant(platform: &Platform) {
    let mut design = Design::new(40, &[]);
    let x = design.embed(200);
    let x = design.conv(x, 30, 9, Gate::Glu);
    design.block(x, &[(140, 8)], Gate::Glu);
    Specimen::new(design).check(&platform.variants, &[14, 1], 0.2);
}

/// Given SMs enough, Hopper splits these reductions over clusters of two to eight blocks. The last is longer than the
/// ring even then.
fn few_tokens_at_every_depth(platform: &Platform) {
    let mut design = Design::new(40, &[]);
    let mut x = design.embed(32);
    for taps in (1..=16).step_by(3) {
        x = design.block(x, &[(32, taps)], Gate::Glu);
    }
    design.block(x, &[(200, 1), (32, 14)], Gate::Glu);
    let specimen = Specimen::new(design);
    let launches = specimen.count_kernels(&platform.automatic, &specimen.sequences(&[21]), false, "gated_sm90_32x64");
    assert_eq!(launches, if platform.is_hopper() { 8 } else { 0 });
    specimen.check_scores(platform.usual(), &[21]);
}

/// The gated layer has 256 + 192 columns, and its gradients 224 + 192.
fn last_tile_of_192_on_every_variant(platform: &Platform) {
    let mut design = Design::new(20, &[]);
    let x = design.embed(416);
    let x = design.dropout(x);
    let x = design.conv(x, 224, 1, Gate::Glu);
    design.dropout(x);
    Specimen::new(design).check(&platform.variants, &[20], 0.2);
}

/// A weight gradient of one tile, whose reduction a GPU splits between blocks.
fn long_reduction_over_tokens(platform: &Platform) {
    let mut design = Design::new(20, &[]);
    let x = design.embed(16);
    design.conv(x, 16, 1, Gate::Glu);
    Specimen::new(design).check(platform.usual(), &[1500, 1100], 0.0);
}
