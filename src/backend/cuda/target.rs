//! What plans are made for, and the choice of each launch's variant: by the caller, by a tuning table, or by formula.

use std::sync::Arc;

use super::cost::Problem;
use super::tiles::{MAX_CLUSTER_BLOCKS, MainLoop, TILES, Tile};
use crate::backend::Options;
use crate::backend::tuning::{Card, Choice, LaunchKey, PlanEntry, Task, Tuning};
use crate::error::{Error, Result};

/// The variants of a narrow tail.
pub const PORTABLE_TAIL: &str = "sm80_tail";
pub const HOPPER_TAIL: &str = "sm90_tail";
/// Tuning tries each tile with this many of its splits, which the formula ranks.
const SPLITS_TO_TRY: usize = 3;

/// What a card can do with the code that this build has for it, and with its driver.
#[derive(Clone, Copy, Debug)]
pub struct Abilities {
    pub dependent_launch: bool,
    pub large_tile: bool,
    /// For each size from 2 on, how many clusters run at once.
    pub resident_clusters: [usize; MAX_CLUSTER_BLOCKS + 1],
}

impl Abilities {
    /// Those of a card that is not at hand. Large clusters have been seen to reach 120 of an H100's 132 SMs.
    pub fn assumed(card: &Card) -> Abilities {
        let hopper = card.kernels == "hopper";
        let resident = |size: usize| match size {
            2 if hopper => card.sm_count / 2,
            3.. if hopper => card.sm_count * 120 / 132 / size,
            _ => 0,
        };
        Abilities {
            dependent_launch: hopper || ["sm_100", "sm_120"].contains(&card.architecture.as_str()),
            large_tile: ["sm_80", "sm_100"].contains(&card.architecture.as_str()),
            resident_clusters: std::array::from_fn(resident),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Target {
    pub sm_count: usize,
    /// Whether the `sm_90a` kernels may be used.
    pub hopper: bool,
    pub abilities: Abilities,
    pub forced_tile: Option<&'static Tile>,
    pub fuse_blocks: Option<bool>,
    pub branches: Option<bool>,
    pub tuning: Option<Arc<Tuning>>,
}

/// A tile, and between how many blocks its reduction is split.
pub type Tiling = (&'static Tile, usize);

/// The card that plans are shown for when none is named: an H100 SXM.
pub fn h100() -> Card {
    Card {
        name: "NVIDIA H100 80GB HBM3".into(),
        architecture: "sm_90".into(),
        sm_count: 132,
        kernels: "hopper".into(),
        memory_bytes: 81_559 << 20,
    }
}

impl Target {
    pub fn new(card: &Card, abilities: Abilities, options: &Options) -> Result<Target> {
        let mut target = Target {
            sm_count: card.sm_count,
            hopper: card.kernels == "hopper",
            abilities,
            forced_tile: None,
            fuse_blocks: options.fuse_blocks,
            branches: options.branches,
            tuning: None,
        };
        if let Some(variant) = &options.variant {
            let names = target.tiles().map(|tile| tile.name).collect::<Vec<_>>().join(", ");
            let unknown = || Error::Invalid(format!("{} has no kernel variant {variant:?}; it has {names}", card.name));
            let forced = target.tiles().find(|tile| tile.name == variant).ok_or_else(unknown)?;
            target.forced_tile = Some(forced);
        }
        if let Some(path) = &options.tuning {
            let table = Tuning::open(path)?;
            target.check(&table, card).map_err(|problem| Error::file(path, problem))?;
            target.tuning = Some(Arc::new(table));
        }
        Ok(target)
    }

    #[cfg(test)]
    pub fn h100() -> Target {
        Target::new(&h100(), Abilities::assumed(&h100()), &Options::default()).unwrap()
    }

    /// Says why `table` cannot be used on `card`, as the end of a sentence whose subject is the table's file.
    pub fn check(&self, table: &Tuning, card: &Card) -> Result<(), String> {
        if !table.card.is_like(card) {
            return Err(format!("is a tuning table for another card: {}, not {card}", table.card));
        }
        let exists = |name: &str| {
            name == PORTABLE_TAIL || (self.hopper && name == HOPPER_TAIL) || self.tiles().any(|tile| tile.name == name)
        };
        match table.launches.iter().map(|entry| &entry.choice.variant).find(|name| !exists(name)) {
            Some(name) => Err(format!("is a tuning table that picks {name:?}, which this build lacks: tune again")),
            None => Ok(()),
        }
    }

    pub fn tiles(&self) -> impl Iterator<Item = &'static Tile> {
        TILES.iter().filter(|tile| match tile.main_loop {
            MainLoop::Portable => true,
            MainLoop::PortableLarge => self.abilities.large_tile,
            MainLoop::Cooperative | MainLoop::PingPong | MainLoop::FewTokens => self.hopper,
            MainLoop::Multicast => self.resident_clusters(tile.blocks()) > 0,
        })
    }

    /// How many clusters of `size` blocks run at once, or 0 if none can be launched.
    pub fn resident_clusters(&self, size: usize) -> usize {
        if size == 1 {
            return self.sm_count;
        }
        // Beside NCCL there are fewer SMs than the driver counted on.
        self.abilities.resident_clusters[size].min((self.sm_count / size).max(1))
    }

    /// What the caller or else the table says about a whole plan.
    pub fn plan_choices(&self, task: Task, tokens: usize) -> PlanEntry {
        let tuned = self.tuning.as_ref().and_then(|table| table.plan(task, tokens));
        PlanEntry {
            task,
            tokens,
            fuse_blocks: self.fuse_blocks.or(tuned.and_then(|entry| entry.fuse_blocks)),
            branches: self.branches.or(tuned.and_then(|entry| entry.branches)),
        }
    }

    pub fn tuned(&self, key: &LaunchKey) -> Option<&Choice> {
        self.tuning.as_ref()?.choice(key)
    }

    /// How to run a product, of which at most `max_rows` rows will be live.
    pub fn choose(&self, problem: &Problem, max_rows: usize, key: &LaunchKey) -> Tiling {
        if let Some(forced) = self.forced_tile.filter(|tile| tile.serves(problem.form())) {
            return self.ranked_splits(problem, forced, max_rows)[0];
        }
        if let Some(choice) = self.tuned(key)
            && let Some(tile) = self.tiles().find(|tile| tile.name == choice.variant && tile.serves(problem.form()))
        {
            // An entry that was timed at another size may ask for more splits than this one allows.
            return (tile, choice.splits.clamp(1, self.most_splits(problem, tile, max_rows)));
        }
        self.cheapest(problem, max_rows)
    }

    /// The ways to run a product that are worth timing.
    pub fn candidates(&self, problem: &Problem, max_rows: usize) -> Vec<Tiling> {
        let tiles = self.tiles().filter(|tile| tile.serves(problem.form()));
        tiles.flat_map(|tile| self.ranked_splits(problem, tile, max_rows).into_iter().take(SPLITS_TO_TRY)).collect()
    }

    fn cheapest(&self, problem: &Problem, max_rows: usize) -> Tiling {
        let tiles = self.tiles().filter(|tile| tile.serves(problem.form()) && tile.main_loop != MainLoop::Multicast);
        let best_of_each = tiles.map(|tile| self.ranked_splits(problem, tile, max_rows)[0]);
        let cheapest = best_of_each.min_by(|a, b| self.cycles(problem, a).total_cmp(&self.cycles(problem, b)));
        cheapest.expect("the portable tiles serve every form")
    }

    /// Every way to split `problem` on `tile`, the cheapest first.
    fn ranked_splits(&self, problem: &Problem, tile: &'static Tile, max_rows: usize) -> Vec<Tiling> {
        let tilings = (1..=self.most_splits(problem, tile, max_rows)).map(|splits| (tile, splits));
        let mut costed: Vec<(f64, Tiling)> = tilings.map(|tiling| (self.cycles(problem, &tiling), tiling)).collect();
        costed.sort_by(|a, b| a.0.total_cmp(&b.0));
        costed.into_iter().map(|(_, tiling)| tiling).collect()
    }

    fn most_splits(&self, problem: &Problem, tile: &Tile, max_rows: usize) -> usize {
        let launches = |&splits: &usize| self.resident_clusters(tile.cluster(splits)) > 0;
        (1..=problem.most_splits(tile, max_rows)).take_while(launches).count()
    }

    fn cycles(&self, problem: &Problem, &(tile, splits): &Tiling) -> f64 {
        let cluster = tile.cluster(splits);
        problem.estimate(tile, splits).cycles(self.resident_clusters(cluster) * cluster)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::cuda::tiles::ProductKind;
    use crate::backend::tuning::LaunchEntry;

    fn forward(rows: usize, columns: usize, depth: usize, taps: usize) -> Problem {
        let kind = ProductKind::ConvForwardGated;
        Problem { kind, learns: true, rows, columns, results: 1, depth, reductions: taps }
    }

    fn key(problem: &Problem) -> LaunchKey {
        let Problem { rows, columns, depth, reductions, .. } = *problem;
        let kernel = problem.kind.stem().into();
        LaunchKey { task: Task::Train, kernel, outputs: columns, inputs: depth, taps: reductions, rows }
    }

    fn choose(target: &Target, problem: Problem) -> Tiling {
        target.choose(&problem, problem.rows, &key(&problem))
    }

    fn with_entry(problem: &Problem, variant: &str, splits: usize) -> Tuning {
        let entry = LaunchEntry { key: key(problem), choice: Choice { variant: variant.into(), splits } };
        Tuning { launches: vec![entry], ..Tuning::new(h100()) }
    }

    #[test]
    fn a_large_convolution_gets_a_wide_unsplit_tile_and_no_padding() {
        let (tile, splits) = choose(&Target::h100(), forward(32_768, 1728, 864, 4));
        assert_eq!((tile.name, splits, tile.issued_columns(1728)), ("sm90_128x256", 1, 1728));
    }

    #[test]
    fn only_gradients_get_the_tile_that_fits_a_width_of_850() {
        let dgrad = Problem { kind: ProductKind::ConvDgrad, ..forward(8448, 864, 1728, 4) };
        assert_eq!(choose(&Target::h100(), dgrad), (&TILES[4], 1));
        let forced = Target { forced_tile: Some(&TILES[4]), ..Target::h100() };
        assert_ne!(choose(&forced, forward(8448, 864, 1728, 4)).0.columns, 224);
    }

    #[test]
    fn a_long_epilogue_is_hidden_where_a_short_one_is_not() {
        let tile = |kind| choose(&Target::h100(), Problem { kind, ..forward(16_896, 1024, 1024, 1) }).0.name;
        assert_eq!(tile(ProductKind::ConvDgrad), "sm90_128x128");
        assert_eq!(tile(ProductKind::ConvForward), "sm90_128x256");
        assert_eq!(choose(&Target::h100(), forward(16_384, 1024, 128, 1)).0.name, "sm90_128x128");
    }

    #[test]
    fn one_sentence_splits_the_reduction_over_clusters_until_most_sms_read() {
        let problem = forward(32, 1728, 864, 4);
        let (tile, splits) = choose(&Target::h100(), problem);
        assert_eq!(tile.name, "sm90_32x64");
        assert!((100..=132).contains(&(problem.tiles(tile) * splits)), "{splits}");
    }

    #[test]
    fn a_small_weight_gradient_is_split_over_tokens() {
        let problem = Problem { kind: ProductKind::ConvWgrad, ..forward(256, 512, 32_768, 1) };
        let (tile, splits) = choose(&Target::h100(), problem);
        assert!(problem.tiles(tile) * splits >= 100, "{tile:?} {splits}");
    }

    #[test]
    fn other_cards_get_portable_tiles_and_the_large_one_only_if_it_fits() {
        let tile = |architecture: &str, sm_count| {
            let card = Card { architecture: architecture.into(), sm_count, kernels: "portable".into(), ..h100() };
            let target = Target::new(&card, Abilities::assumed(&card), &Options::default()).unwrap();
            choose(&target, forward(8192, 1728, 864, 4)).0.name
        };
        assert_eq!([tile("sm_75", 40), tile("sm_80", 108)], ["sm80_128x128", "sm80_128x256"]);
    }

    #[test]
    fn no_cluster_is_larger_than_the_card_can_launch() {
        let mut partition = Target::h100();
        partition.abilities.resident_clusters[3..].fill(0);
        let problem = forward(32, 256, 864, 4);
        let largest = |target: &Target| {
            target.candidates(&problem, 32).into_iter().map(|(tile, splits)| tile.cluster(splits)).max()
        };
        assert_eq!([largest(&Target::h100()), largest(&partition)], [Some(8), Some(2)]);
    }

    #[test]
    fn multicast_is_tried_in_tuning_and_used_only_once_a_table_picks_it() {
        let problem = forward(32_768, 1728, 864, 4);
        let is_multicast = |(tile, _): Tiling| tile.main_loop == MainLoop::Multicast;
        assert!(!is_multicast(choose(&Target::h100(), problem)));
        assert!(Target::h100().candidates(&problem, problem.rows).into_iter().any(is_multicast));

        let table = with_entry(&problem, "sm90_256x256_multicast", 9);
        let (tile, splits) = choose(&Target { tuning: Some(Arc::new(table)), ..Target::h100() }, problem);
        // So many tiles have no tickets to split with.
        assert_eq!((tile.name, splits), ("sm90_256x256_multicast", 1));
    }

    #[test]
    fn a_table_must_be_for_this_card_and_name_variants_that_exist() {
        let problem = forward(128, 128, 128, 1);
        let check = |table: &Tuning, card: Card| Target::h100().check(table, &card);
        let table = with_entry(&problem, "sm90_128x64", 1);
        assert_eq!(check(&table, Card { memory_bytes: 1, ..h100() }), Ok(()));
        for other in [Card { sm_count: 114, ..h100() }, Card { name: "NVIDIA H200".into(), ..h100() }] {
            assert!(check(&table, other).unwrap_err().contains("another card: NVIDIA H100"));
        }
        assert!(check(&with_entry(&problem, "sm90_1x1", 1), h100()).unwrap_err().contains("sm90_1x1"));
    }
}
