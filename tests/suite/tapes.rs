//! Tapes unlike the paper's models, where operations match no fusion rule or match one in an odd way.

use gcnn::Gate;

use super::Case;
use super::support::{Design, Node, Specimen};

const WIDTH: usize = 22;

/// Records the operations that follow an embedding.
type Recorder = fn(&mut Design, Node) -> Node;

pub(super) fn cases() -> Vec<Case> {
    let tapes: [(&str, Recorder); 15] = [
        ("embedding_alone", |_, x| x),
        ("dropout_before_the_softmax", |d, x| {
            let h = glu(d, x);
            d.dropout(h)
        }),
        ("two_dropouts_of_one_tensor", |d, x| {
            let h = glu(d, x);
            let first = d.dropout(h);
            let second = d.dropout(h);
            let first = glu(d, first);
            let second = glu(d, second);
            d.residual(first, second, 0.8)
        }),
        ("dropout_of_a_dropout", |d, x| {
            let once = d.dropout(x);
            let twice = d.dropout(once);
            glu(d, twice)
        }),
        ("dropped_skip", |d, x| {
            let h = glu(d, x);
            let dropped = d.dropout(h);
            let y = glu(d, dropped);
            d.residual(y, dropped, 0.7)
        }),
        ("dropout_inside_a_residual", |d, x| {
            let h = glu(d, x);
            let dropped = d.dropout(h);
            d.residual(dropped, x, 0.7)
        }),
        ("tensor_added_to_itself", |d, x| {
            let h = glu(d, x);
            let doubled = d.residual(h, h, 0.9);
            glu(d, doubled)
        }),
        ("residual_on_an_embedding", |d, x| {
            let h = glu(d, x);
            d.residual(x, h, -0.5)
        }),
        ("residual_on_an_lstm", |d, x| {
            let h = d.lstm(x, WIDTH);
            let y = d.residual(h, x, 0.7);
            d.dropout(y)
        }),
        ("scan_with_several_readers", |d, x| {
            let h = d.scanned_conv(x, WIDTH, 3, Gate::Glu);
            let dropped = d.dropout(h);
            let y = d.scanned_conv(dropped, WIDTH, 1, Gate::Glu);
            d.residual(y, h, 0.7)
        }),
        ("two_embeddings", |d, x| {
            let other = d.embed(WIDTH);
            let sum = d.residual(x, other, 1.0);
            glu(d, sum)
        }),
        ("skip_recorded_after_its_convolution", |d, x| {
            let h = glu(d, x);
            let skip = d.linear(x, WIDTH);
            d.residual(h, skip, 0.7)
        }),
        ("many_readers", |d, x| {
            let h = glu(d, x);
            let mut y = h;
            for _ in 0..3 {
                let next = glu(d, y);
                y = d.residual(next, h, 0.8);
            }
            y
        }),
        ("residual_of_a_residual", |d, x| {
            let h = d.linear(x, WIDTH);
            let y = d.residual(h, x, 1.0);
            d.residual(y, x, 0.4)
        }),
        ("convolutions_around_an_lstm", |d, x| {
            let h = d.block(x, &[(WIDTH, 4)], Gate::Gtu);
            let h = d.lstm(h, 17);
            d.block(h, &[(WIDTH, 2)], Gate::Glu)
        }),
    ];
    let case = |(name, record): (&str, Recorder)| {
        Case::new(name, move |platform| {
            let mut design = Design::new(40, &[15]);
            let x = design.embed(WIDTH);
            record(&mut design, x);
            let specimen = Specimen::new(design);
            // The fused operations differ with and without dropout.
            for dropout in [0.0, 0.25] {
                specimen.check(platform.usual(), &[12, 1, 9, 11], dropout);
            }
        })
    };
    tapes.into_iter().map(case).collect()
}

fn glu(design: &mut Design, x: Node) -> Node {
    design.conv(x, WIDTH, 2, Gate::Glu)
}
