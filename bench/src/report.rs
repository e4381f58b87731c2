//! Prints figures side by side. Less is better in every row.

use std::{
    fmt,
    io::{self, Write},
    time::Duration,
};

use tabwriter::TabWriter;

pub enum Figure {
    /// At least one.
    Times(Vec<Duration>),
    Bytes(u64),
}

/// Each row has a title, Flyball's figure and Kubernetes'.
pub fn compare<'a>(rows: impl IntoIterator<Item = (&'a str, Figure, Figure)>) -> io::Result<()> {
    let mut table = TabWriter::new(io::stdout()).padding(3);
    writeln!(table, "\tFlyball\tKubernetes\tRatio")?;
    for (title, ours, theirs) in rows {
        writeln!(table, "{title}\t{ours}\t{theirs}\t{:.1}", theirs.value() / ours.value())?;
    }
    writeln!(table, "\nTimes are medians, with the least and the most.")?;
    table.flush()
}

impl Figure {
    /// In milliseconds or MiB.
    fn value(&self) -> f64 {
        match self {
            Self::Times(times) => spread(times)[1],
            Self::Bytes(bytes) => *bytes as f64 / f64::from(1 << 20),
        }
    }
}

impl fmt::Display for Figure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Times(times) => {
                let [min, median, max] = spread(times);
                write!(f, "{median:.0} ms ({min:.0} to {max:.0})")
            }
            Self::Bytes(_) => write!(f, "{:.1} MiB", self.value()),
        }
    }
}

/// The least, the median and the most, in milliseconds.
fn spread(times: &[Duration]) -> [f64; 3] {
    let mut times = times.to_vec();
    times.sort();
    let last = times.len() - 1;
    let median = (times[last / 2] + times[last.div_ceil(2)]) / 2;
    [times[0], median, times[last]].map(|time| time.as_secs_f64() * 1000.0)
}
