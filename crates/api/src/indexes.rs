//! The completion indexes of a Job, written as rising numbers and ranges: `1,3-5,7`.

use std::{ops::RangeInclusive, str::FromStr};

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

    pub fn overlaps(&self, other: &Self) -> bool {
        self.0.iter().any(|ours| {
            let nearest = other.0.partition_point(|theirs| theirs.end() < ours.start());
            other.0.get(nearest).is_some_and(|theirs| theirs.start() <= ours.end())
        })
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
}
