//! The PersistentVolumes that have had a folder on this node, as empty files in `STATE/used-volumes`, named
//! by uid. A record outlasts its volume, because a backup can bring the volume back.

use std::{
    fs::{self, File},
    io::{self, ErrorKind},
    path::{Path, PathBuf},
};

use anyhow::Context as _;
use flyball_api::kinds::PersistentVolume;
use flyball_files as files;
use flyball_runtime::Machine;

/// Past this, the older half is dropped. The folder is listed at each write, which this keeps to milliseconds.
const MAX_RECORDS: usize = 8192;

pub struct UseRecord(PathBuf);

impl UseRecord {
    pub fn of(machine: &Machine, volume: &PersistentVolume) -> anyhow::Result<Self> {
        let state = machine.state().context("this node keeps no folders")?;
        Ok(Self(state.join("used-volumes").join(files::relative_path(volume.metadata.uid.as_str())?)))
    }

    pub fn exists(&self) -> io::Result<bool> {
        self.0.try_exists()
    }

    pub fn write(&self) -> io::Result<()> {
        let folder = self.0.parent().unwrap_or(&self.0);
        fs::create_dir_all(folder)?;
        File::create(&self.0)?;
        trim(folder, MAX_RECORDS)
    }
}

fn trim(folder: &Path, limit: usize) -> io::Result<()> {
    let mut records = files::entries(folder)?;
    if records.len() <= limit {
        return Ok(());
    }
    records.sort_by_cached_key(|record| record.metadata().and_then(|file| file.modified()).ok());
    let surplus = &records[..records.len() - limit / 2];
    surplus.iter().try_for_each(|record| files::ignore_error(ErrorKind::NotFound, fs::remove_file(record)))
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, UNIX_EPOCH};

    use itertools::Itertools;

    use super::*;

    #[test]
    fn the_oldest_records_are_dropped_first() {
        let folder = tempfile::tempdir().unwrap();
        for (second, name) in (1..).zip(["e", "a", "d", "b", "c"]) {
            let record = File::create(folder.path().join(name)).unwrap();
            record.set_modified(UNIX_EPOCH + Duration::from_secs(second)).unwrap();
            trim(folder.path(), 4).unwrap();
        }
        let kept = files::entries(folder.path()).unwrap().into_iter().sorted().collect_vec();
        assert_eq!(kept, ["b", "c"].map(|name| folder.path().join(name)));
    }
}
