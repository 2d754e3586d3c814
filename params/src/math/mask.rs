//! Which keys a query sees. Under every mask they are one range, whose ends move one key with each token.

use crate::{MAX_KEYS, Span};

/// All five masks in one form: a band round each query's position, cut off at a limit.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mask {
    before: u32,
    after: u32,
    /// The position of the first query, or `UNBOUNDED` to have the last query face the last key.
    first_position: u32,
    limit: u32,
}

const UNBOUNDED: u32 = u32::MAX;

impl Default for Mask {
    fn default() -> Self {
        Self::NONE
    }
}

impl Mask {
    /// Every key.
    pub const NONE: Self = Self::band(UNBOUNDED, UNBOUNDED);
    /// The keys up to the query's own.
    pub const CAUSAL: Self = Self::band(UNBOUNDED, 0);

    /// The query's own key, `before` earlier ones and `after` later ones.
    pub const fn band(before: u32, after: u32) -> Self {
        // No key lies further back, and `position` needs the bound.
        let before = if before < MAX_KEYS { before } else { MAX_KEYS };
        Self { before, after, first_position: UNBOUNDED, limit: MAX_KEYS }
    }

    /// `compressed` keys that everyone sees, then a segment of `window` valid rows, causal from its top left if asked.
    pub fn segmented(compressed: u32, window: Option<u32>, causal: bool) -> Self {
        let compressed = compressed.min(MAX_KEYS);
        let limit = compressed.saturating_add(window.unwrap_or(UNBOUNDED)).min(MAX_KEYS);
        Self { before: UNBOUNDED, first_position: compressed, limit, ..if causal { Self::CAUSAL } else { Self::NONE } }
    }

    /// The same without the keys that lie further from a query than any in its `chunk` can.
    pub fn within_chunks(self, chunk: u32) -> Self {
        Self { before: self.before.min(chunk - 1), after: self.after.min(chunk - 1), ..self }
    }

    /// The same without the keys from `limit` on.
    pub fn up_to(self, limit: u32) -> Self {
        Self { limit: self.limit.min(limit), ..self }
    }

    /// Whether all the queries of a sequence see the same keys.
    pub fn is_uniform(self) -> bool {
        self.before >= MAX_KEYS && self.after == UNBOUNDED
    }

    /// Whether each query sees all keys up to its own, and the last query faces the last key.
    pub fn hides_no_past(self) -> bool {
        (self.before == MAX_KEYS) & (self.first_position == UNBOUNDED) & (self.limit == MAX_KEYS)
    }

    /// The same mask, if it [hides no past](Self::hides_no_past).
    pub fn with_whole_past(self) -> Self {
        Self::band(UNBOUNDED, self.after)
    }

    /// The most keys, out of `keys`, that `tokens` consecutive queries see between them.
    pub fn reach(self, tokens: u32, keys: u32) -> u32 {
        self.before.saturating_add(self.after).saturating_add(tokens).min(keys).min(self.limit)
    }

    /// The view from query `token` on, in a sequence of `queries` queries and `keys` keys.
    pub fn view(self, token: u32, queries: u32, keys: u32) -> View {
        let position = i64::from(token)
            + match self.first_position {
                UNBOUNDED => i64::from(keys) - i64::from(queries),
                first => i64::from(first),
            };
        // Ends this far out stay out of range for every token of a tile, and fit 32 bits.
        let narrow = |key: i64| key.clamp(i32::MIN.into(), 2 * i64::from(MAX_KEYS)) as i32;
        View {
            start: narrow(position - i64::from(self.before)),
            end: narrow(position + i64::from(self.after) + 1),
            limit: keys.min(self.limit) as i32,
        }
    }

    /// The position of the first token of one of its views, unless it is the segmented mask.
    pub fn position(self, view: View) -> i32 {
        view.start.wrapping_add(self.before as i32)
    }

    /// The keys that at least one query of a sequence sees. All others may hold NaN.
    pub fn seen(self, queries: u32, keys: u32) -> Span {
        let [first, last] = [0, queries.saturating_sub(1)].map(|token| self.view(token, queries, keys).keys(0));
        Span::new(first.start, last.end)
    }
}

/// What the tokens of one tile see, counting tokens from the tile's first.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct View {
    start: i32,
    end: i32,
    limit: i32,
}

impl View {
    /// That of a tile of one token, which sees these `keys`.
    pub fn of_one(keys: Span) -> Self {
        Self { start: keys.start as i32, end: keys.end as i32, limit: keys.end as i32 }
    }

    /// The same where keys count from `origin`.
    pub fn counted_from(self, origin: u32) -> Self {
        let [start, end, limit] = [self.start, self.end, self.limit].map(|key| key.saturating_sub(origin as i32));
        Self { start, end, limit }
    }

    /// The keys that `token` sees.
    pub fn keys(self, token: u32) -> Span {
        let [start, end] = [self.start, self.end].map(|key| (key + token as i32).min(self.limit).max(0) as u32);
        Span::new(start, end)
    }

    /// Causal and sliding-window block skipping: the blocks of `size` keys of which some of the `tokens` see something.
    ///
    /// Tokens that see nothing get one block too, wholly masked, so that no kernel needs a path for an empty tile.
    pub fn blocks(self, tokens: Span, size: u32) -> Span {
        let first = self.keys(tokens.start).start / size;
        Span::new(first, self.keys(tokens.end - 1).end.div_ceil(size).max(first + 1))
    }

    /// The blocks of `size` keys `within` some range of which all the `tokens` see everything, so that they need no mask.
    pub fn unmasked_blocks(self, tokens: Span, within: Span, size: u32) -> Span {
        let (start, end) = (self.keys(tokens.end - 1).start, self.keys(tokens.start).end);
        Span::new(start.max(within.start).div_ceil(size), end.min(within.end) / size)
    }
}
