//! A model's layers, and how a list of them is checked and written.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::layer::{Layer, MAX_LAYERS};
use super::notation;
use crate::error::{Error, Result, ensure};
use crate::tape::{MAX_TAPS, MAX_WIDTH};

/// What lies between a model's embedding and its softmax.
///
/// A GCNN's layers parse from fairseq's notation, a Python list of `(width, taps)` or `(width, taps, back)`. A
/// projected block is `P(width, taps)` or `P(width, taps, inner)`, and one that remembers has `R` for `P`. An LSTM's
/// layers are `LSTM[width, …]`.
///
/// ```
/// let layers: gcnn::Layers = "[(512, 5)] + 2 * [(128, 1, 0), (128, 5, 0), (512, 1, 3)]".parse()?;
/// assert_eq!(layers.to_string(), "[(512,5)]+[(128,1,0),(128,5,0),(512,1,3)]*2");
/// # Ok::<(), gcnn::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Layers {
    /// Gated convolutions.
    #[serde(with = "as_notation")]
    Gcnn(Vec<Layer>),
    /// LSTM layers of these widths.
    Lstm(Vec<usize>),
}

impl Layers {
    pub(super) fn output_width(&self) -> usize {
        self.widths().last().copied().unwrap_or(0)
    }

    /// The same layers with every width multiplied by `factor`. Widths that were equal stay so.
    pub(crate) fn scaled(&self, factor: f64) -> Layers {
        let scale = |width: usize| ((width as f64 * factor).round() as usize).max(1);
        let scale_layer = |layer: &Layer| Layer { width: scale(layer.width), inner: layer.inner.map(scale), ..*layer };
        match self {
            Layers::Gcnn(layers) => Layers::Gcnn(layers.iter().map(scale_layer).collect()),
            Layers::Lstm(widths) => Layers::Lstm(widths.iter().copied().map(scale).collect()),
        }
    }

    fn widths(&self) -> Vec<usize> {
        match self {
            Layers::Gcnn(layers) => layers.iter().map(|layer| layer.width).collect(),
            Layers::Lstm(widths) => widths.clone(),
        }
    }

    pub(super) fn check(&self) -> Result<()> {
        let widths = self.widths();
        ensure!((1..=MAX_LAYERS).contains(&widths.len()), "a model has 1 to {MAX_LAYERS} layers, not {}", widths.len());
        for (number, width) in (1..).zip(widths) {
            ensure!((1..=MAX_WIDTH).contains(&width), "layer {number}: a width is 1 to {MAX_WIDTH}, not {width}");
        }
        if let Layers::Gcnn(layers) = self {
            for (number, &Layer { taps, back, inner, remembers, .. }) in (1..).zip(layers) {
                ensure!(
                    (1..=MAX_TAPS).contains(&taps),
                    "layer {number}: a layer is (width, taps), with 1 to {MAX_TAPS} taps, not {taps}"
                );
                ensure!(back <= number, "layer {number}: its skip starts {back} layers back, before the first layer");
                ensure!(inner.is_some() || !remembers, "layer {number}: only a projected block can remember");
                if let Some(inner) = inner {
                    ensure!(
                        (1..=MAX_WIDTH).contains(&inner),
                        "layer {number}: a width is 1 to {MAX_WIDTH}, not {inner}"
                    );
                    ensure!(
                        back == 1,
                        "layer {number}: a projected block has its own skip, so its back is 1, not {back}"
                    );
                }
            }
        }
        Ok(())
    }
}

impl FromStr for Layers {
    type Err = Error;

    fn from_str(text: &str) -> Result<Layers> {
        let not_widths = |_| Error::Invalid(format!("{text:?} is not an LSTM's layers, such as LSTM[256,256]"));
        let layers = match text.trim_start().strip_prefix("LSTM") {
            Some(widths) => Layers::Lstm(serde_json::from_str(widths).map_err(not_widths)?),
            None => Layers::Gcnn(notation::parse(text)?),
        };
        layers.check()?;
        Ok(layers)
    }
}

impl fmt::Display for Layers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Layers::Gcnn(layers) => f.write_str(&notation::write(layers)),
            Layers::Lstm(widths) => write!(f, "LSTM{}", serde_json::json!(widths)),
        }
    }
}

mod as_notation {
    use serde::{Deserialize, Deserializer, Serializer, de};

    use super::{Layer, notation};

    pub fn serialize<S: Serializer>(layers: &[Layer], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&notation::write(layers))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Layer>, D::Error> {
        notation::parse(&String::deserialize(deserializer)?).map_err(de::Error::custom)
    }
}
