//! The masks' ranges against their definitions, key by key.

use fmha_params::Span;
use fmha_params::math::mask::Mask;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

#[derive(Clone, Copy, Debug)]
enum Rule {
    All,
    Causal,
    Band(u32, u32),
    Segmented(u32, Option<u32>, bool),
}

impl Rule {
    fn mask(self) -> Mask {
        match self {
            Self::All => Mask::NONE,
            Self::Causal => Mask::CAUSAL,
            Self::Band(before, after) => Mask::band(before, after),
            Self::Segmented(compressed, window, causal) => Mask::segmented(compressed, window, causal),
        }
    }

    fn sees(self, token: u32, key: u32, queries: u32, keys: u32) -> bool {
        let (i, j) = (i64::from(token), i64::from(key));
        let position = i + i64::from(keys) - i64::from(queries);
        key < keys
            && match self {
                Self::All => true,
                Self::Causal => j <= position,
                Self::Band(before, after) => position - i64::from(before) <= j && j <= position + i64::from(after),
                Self::Segmented(compressed, window, causal) => {
                    let local = j - i64::from(compressed);
                    local < 0 || window.is_none_or(|rows| local < i64::from(rows)) && (!causal || local <= i)
                }
            }
    }
}

fn rules() -> impl Strategy<Value = Rule> {
    let number = || prop_oneof![4 => 0..70u32, 1 => u32::MAX - 1..];
    prop_oneof![
        Just(Rule::All),
        Just(Rule::Causal),
        (number(), number()).prop_map(|(before, after)| Rule::Band(before, after)),
        (number(), prop::option::of(number()), any::<bool>()).prop_map(|(a, b, c)| Rule::Segmented(a, b, c)),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_tile_visits_every_visible_key_and_masks_the_others(
        rule in rules(), queries in 1..90u32, keys in 0..90u32, first in 0..90u32, count in 1..20u32, size in 1..20u32,
    ) {
        let first = first % queries;
        let tokens = Span::new(0, count.min(queries - first));
        let view = rule.mask().view(first, queries, keys);
        let (blocks, unmasked) = (view.blocks(tokens, size), view.unmasked_blocks(tokens, Span::ALL, size));
        let mut needed = Vec::new();
        for (token, key) in (0..tokens.end).flat_map(|token| (0..keys + size).map(move |key| (token, key))) {
            let sees = rule.sees(first + token, key, queries, keys);
            prop_assert_eq!(view.keys(token).contains(key), sees);
            prop_assert!(sees || !unmasked.contains(key / size));
            needed.extend(sees.then_some(key / size));
        }
        match (needed.iter().min(), needed.iter().max()) {
            (Some(first), Some(last)) => prop_assert_eq!(blocks, Span::new(*first, last + 1)),
            _ => prop_assert_eq!(blocks.len(), 1),
        }
    }

    #[test]
    fn the_seen_keys_are_those_that_some_query_sees(rule in rules(), queries in 1..90u32, keys in 0..90u32) {
        let seen = rule.mask().seen(queries, keys);
        prop_assert!(seen.len() <= rule.mask().reach(queries, keys));
        for key in 0..keys + 2 {
            prop_assert_eq!(seen.contains(key), (0..queries).any(|token| rule.sees(token, key, queries, keys)));
        }
    }
}

#[test]
fn positions_do_not_wrap_at_the_limits() {
    let (queries, keys) = (i32::MAX as u32, fmha_params::MAX_KEYS);
    assert!(Mask::CAUSAL.view(0, queries, keys).keys(255).is_empty());
    assert_eq!(Mask::CAUSAL.view(queries - 1, queries, keys).keys(0), Span::new(0, keys));
    assert_eq!(Mask::NONE.view(0, queries, 5).keys(0), Span::new(0, 5));
    assert_eq!(Mask::segmented(3, None, true).view(queries - 1, queries, keys).keys(0), Span::new(0, keys));
}
