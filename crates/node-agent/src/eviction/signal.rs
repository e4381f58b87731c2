//! What a node can run short of, and the levels at which it has.

use std::{collections::BTreeMap, io, str::FromStr};

use flyball_api::Quantity;
use itertools::Itertools;

/// The most urgent first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Signal {
    Memory,
    NodeBytes,
    ImageBytes,
    NodeFiles,
    ImageFiles,
}

const NAMES: [(&str, Signal); 5] = [
    ("memory.available", Signal::Memory),
    ("nodefs.available", Signal::NodeBytes),
    ("imagefs.available", Signal::ImageBytes),
    ("nodefs.inodesFree", Signal::NodeFiles),
    ("imagefs.inodesFree", Signal::ImageFiles),
];

impl Signal {
    pub fn counts_files(self) -> bool {
        matches!(self, Self::NodeFiles | Self::ImageFiles)
    }

    /// The resource's name in a pod's requests.
    pub fn resource(self) -> &'static str {
        match self {
            Self::Memory => "memory",
            Self::NodeBytes | Self::ImageBytes => "ephemeral-storage",
            Self::NodeFiles | Self::ImageFiles => "inodes",
        }
    }
}

#[derive(Clone, Copy)]
pub struct Level {
    pub free: u64,
    pub total: u64,
}

#[derive(Debug, PartialEq)]
pub struct ResourcePressure {
    pub signal: Signal,
    pub free: u64,
    pub threshold: u64,
}

#[derive(Clone, Debug)]
pub struct Thresholds(BTreeMap<Signal, Threshold>);

#[derive(Clone, Copy, Debug)]
enum Threshold {
    Amount(u64),
    Percent(f64),
}

impl Thresholds {
    /// The most urgent first.
    pub fn shortages(
        &self,
        level: impl Fn(Signal) -> io::Result<Option<Level>>,
    ) -> io::Result<Vec<ResourcePressure>> {
        let mut shortages = Vec::new();
        for (&signal, &threshold) in &self.0 {
            let Some(Level { free, total }) = level(signal)? else { continue };
            let threshold = match threshold {
                Threshold::Amount(amount) => amount,
                Threshold::Percent(percent) => (total as f64 * percent / 100.0) as u64,
            };
            shortages.extend((free < threshold).then_some(ResourcePressure { signal, free, threshold }));
        }
        Ok(shortages)
    }
}

impl FromStr for Thresholds {
    type Err = String;

    fn from_str(list: &str) -> Result<Self, String> {
        list.split(',').map(str::trim).filter(|term| !term.is_empty()).map(parse).try_collect().map(Self)
    }
}

fn parse(term: &str) -> Result<(Signal, Threshold), String> {
    let (name, level) =
        term.split_once('<').ok_or_else(|| format!("{term:?} is not of the form SIGNAL<LEVEL"))?;
    let unknown = || format!("{name:?} is not one of {}", NAMES.map(|(name, _)| name).join(", "));
    let (_, signal) = NAMES.into_iter().find(|(known, _)| *known == name).ok_or_else(unknown)?;
    let threshold = match level.strip_suffix('%') {
        Some(percent) => percent.parse().ok().filter(|it| (0.0..100.0).contains(it)).map(Threshold::Percent),
        None => {
            level.parse::<Quantity>().ok().and_then(|it| it.units().try_into().ok()).map(Threshold::Amount)
        }
    };
    Ok((
        signal,
        threshold.ok_or_else(|| format!("{level:?} is neither an amount nor a percentage below 100"))?,
    ))
}
