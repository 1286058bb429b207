//! Parses the values of flags, in every form in which the command prints them.

use clap::builder::{PossibleValuesParser, TypedValueParser};

use super::Preset;

/// Parses a whole number such as `2048`, `2,048` or `2.5M`.
pub(crate) fn count<T: TryFrom<u64>>(text: &str) -> Result<T, &'static str> {
    let mut groups = text.split(',');
    let is_grouped = groups.next().is_some() && groups.all(|group| group.len() == 3);
    let digits = if is_grouped { text.replace(',', "") } else { text.to_owned() };
    let scaled = [("k", 1e3), ("K", 1e3), ("M", 1e6), ("B", 1e9)].into_iter().find_map(|(suffix, factor)| {
        let value = factor * digits.strip_suffix(suffix)?.parse::<f64>().ok()?;
        (0.0..1e15).contains(&value).then_some(value.round() as u64)
    });
    let number = scaled.or(digits.parse().ok()).and_then(|number| number.try_into().ok());
    number.ok_or("it must be a whole number, such as 2048, 2,048 or 2.5M")
}

pub(super) fn betas(text: &str) -> Result<[f32; 2], &'static str> {
    let numbers: Option<Vec<f32>> = text.split(',').map(|beta| beta.trim().parse().ok()).collect();
    numbers.and_then(|numbers| numbers.try_into().ok()).ok_or("the betas are two numbers with a comma between them")
}

pub(super) fn cutoffs(text: &str) -> Result<Vec<usize>, &'static str> {
    if text.is_empty() || text.eq_ignore_ascii_case("none") {
        return Ok(Vec::new());
    }
    let cutoffs: Result<_, _> = text.split(',').map(|cutoff| cutoff.trim().parse()).collect();
    cutoffs.map_err(|_| "cutoffs are whole numbers with commas between them, or none")
}

pub(super) fn preset() -> impl TypedValueParser<Value = &'static Preset> {
    PossibleValuesParser::new(Preset::all().iter().map(|preset| preset.name)).try_map(|name| Preset::named(&name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_count_is_read_as_it_is_printed_and_a_decimal_comma_is_refused() {
        let read = ["2048", "1,234,567", "2.5M", "219k"].map(count::<u64>);
        assert_eq!(read, [Ok(2048), Ok(1_234_567), Ok(2_500_000), Ok(219_000)]);
        assert!(["2,5M", "1,5", "2.5", "-1", "-1k", "nanM", ""].iter().all(|text| count::<u64>(text).is_err()));
    }
}
