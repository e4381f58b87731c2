//! The completion indexes of a Job, written as rising numbers and ranges: `1,3-5,7`.

use std::{fmt, ops::RangeInclusive, str::FromStr};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Indexes(Vec<RangeInclusive<u32>>);

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("expected indexes and ranges of them in rising order, such as 1,3-5")]
pub struct IndexesError;

impl Indexes {
    pub fn count(&self) -> u32 {
        self.0.iter().fold(0, |sum, range| sum.saturating_add(range.end() - range.start()).saturating_add(1))
    }

    pub fn last(&self) -> Option<u32> {
        self.0.last().map(|range| *range.end())
    }

    pub fn contains(&self, index: u32) -> bool {
        self.ranges_from(index).first().is_some_and(|range| range.contains(&index))
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.count_shared(other) > 0
    }

    pub fn count_shared(&self, other: &Self) -> u32 {
        let shared = self.0.iter().flat_map(|ours| {
            let touching =
                other.ranges_from(*ours.start()).iter().take_while(|theirs| theirs.start() <= ours.end());
            touching.map(|theirs| *ours.start().max(theirs.start())..=*ours.end().min(theirs.end()))
        });
        Self(shared.collect()).count()
    }

    pub fn union(&self, other: &Self) -> Self {
        Self::merge(self.0.iter().chain(&other.0).cloned().collect())
    }

    pub fn below(&self, end: u32) -> Self {
        let reached = self.0.iter().take_while(|range| *range.start() < end);
        Self(reached.map(|range| *range.start()..=(end - 1).min(*range.end())).collect())
    }

    /// The indexes below `end` that are not among these, in rising order.
    pub fn absent_below(&self, end: u32) -> impl Iterator<Item = u32> {
        let starts = [0].into_iter().chain(self.0.iter().map(|range| range.end().saturating_add(1)));
        let ends = self.0.iter().map(|range| *range.start()).chain([end]);
        starts.zip(ends).flat_map(move |(start, next)| start..next.min(end))
    }

    /// The ranges that reach `index` or lie beyond it.
    fn ranges_from(&self, index: u32) -> &[RangeInclusive<u32>] {
        &self.0[self.0.partition_point(|range| *range.end() < index)..]
    }

    fn merge(mut ranges: Vec<RangeInclusive<u32>>) -> Self {
        ranges.sort_by_key(|range| *range.start());
        ranges.dedup_by(|next, kept| {
            let joins = *next.start() <= kept.end().saturating_add(1);
            if joins {
                *kept = *kept.start()..=*kept.end().max(next.end());
            }
            joins
        });
        Self(ranges)
    }
}

impl FromIterator<u32> for Indexes {
    fn from_iter<I: IntoIterator<Item = u32>>(indexes: I) -> Self {
        Self::merge(indexes.into_iter().map(|index| index..=index).collect())
    }
}

/// It takes three indexes in a row to make a range.
impl fmt::Display for Indexes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = self.0.iter().map(|range| match (range.start(), range.end()) {
            (first, last) if first == last => first.to_string(),
            (first, last) if last - first == 1 => format!("{first},{last}"),
            (first, last) => format!("{first}-{last}"),
        });
        f.write_str(&parts.collect::<Vec<_>>().join(","))
    }
}

impl FromStr for Indexes {
    type Err = IndexesError;

    fn from_str(text: &str) -> Result<Self, IndexesError> {
        let number = |digits: &str| digits.parse::<u32>().map_err(|_| IndexesError);
        let mut indexes = Self::default();
        for part in text.split(',').filter(|_| !text.is_empty()) {
            let range = part.split_once('-');
            let (first, last) = range.unwrap_or((part, part));
            let (first, last) = (number(first)?, number(last)?);
            if range.is_some() && first >= last || indexes.last() >= Some(first) {
                return Err(IndexesError);
            }
            indexes.0.push(first..=last);
        }
        Ok(indexes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_rising_lists_are_read() {
        for (text, count) in [("", 0), ("0", 1), ("1,3-5,6", 5), ("0-4294967295", u32::MAX)] {
            assert_eq!(text.parse::<Indexes>().unwrap().count(), count, "{text}");
        }
        for text in [",", "1,", "2,1", "1,1", "3-3", "1-3,3", "1-2-3", "-1", "a"] {
            assert_eq!(text.parse::<Indexes>(), Err(IndexesError), "{text}");
        }
    }

    #[test]
    fn overlap() {
        let ours: Indexes = "1,4-6".parse().unwrap();
        for (theirs, expected) in [("", false), ("0,2-3,7", false), ("6", true), ("0-9", true)] {
            assert_eq!(ours.overlaps(&theirs.parse().unwrap()), expected, "{theirs}");
        }
    }

    #[test]
    fn arithmetic() {
        let ours: Indexes = "1,4,5,9-12".parse().unwrap();
        let all = ours.union(&[7, 0, 6, 10].into_iter().collect());
        assert_eq!(all.to_string(), "0,1,4-7,9-12");
        assert_eq!([0, 5, 10].map(|end| all.below(end).to_string()), ["", "0,1,4", "0,1,4-7,9"]);
        assert_eq!(all.absent_below(15).collect::<Vec<_>>(), [2, 3, 8, 13, 14]);
        assert_eq!(all.absent_below(3).collect::<Vec<_>>(), [2]);
        assert_eq!([7, 8].map(|index| all.contains(index)), [true, false]);
        assert_eq!(all.count_shared(&"1-9".parse().unwrap()), 6);
    }
}
