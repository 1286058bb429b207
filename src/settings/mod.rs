//! What a run can be told: presets, recipes, and changes to a shape or a recipe.
//!
//! Each setting is declared once, with its flag. The command and the Python package both parse those flags.

#[cfg(feature = "cli")]
pub(crate) mod flags;
mod presets;
mod recipe;
mod schedule;
mod shape;

pub use presets::Preset;
pub use recipe::{Recipe, RecipeChanges};
pub use schedule::Schedule;
pub use shape::ShapeChanges;
