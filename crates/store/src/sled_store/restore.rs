//! Replacing all that a folder holds. A marker keeps the folder from being served until that is complete.

use std::path::Path;

use super::disk::Disk;
use super::folder::Folder;
use super::{database, space};
use crate::table::FIRST_REVISION;
use crate::{Entry, Existing, Image, OpenError, RestoreError, Revision};

pub fn restore(path: &Path, image: Image, existing: Existing) -> Result<Revision, RestoreError> {
    let failed = |cause| OpenError::from_io(path, cause);
    let used = match Folder::claim(path).and_then(|folder| Disk::open(folder).map_err(failed)) {
        Ok((_, held)) if held.is_empty() || existing == Existing::Replace => held.revision(),
        Err(OpenError::Damaged { .. }) if existing == Existing::Replace => FIRST_REVISION,
        Ok(_) | Err(OpenError::Damaged { .. }) => {
            return Err(RestoreError::Occupied { place: format!("the data folder {path:?}") });
        }
        Err(OpenError::UnfinishedRestore { .. }) => FIRST_REVISION,
        Err(error) => return Err(error.into()),
    };
    let (folder, revision) = Folder::clear(path, used.max(image.beyond) + 1).map_err(failed)?;
    let entries = image.entries.into_iter().map(|(key, value)| Entry { key, value, revision });
    database::write(&folder.sled(), revision, entries, || space::require_room_for_step(folder.available()?))
        .and_then(|()| folder.finish_creation())
        .and_then(|()| folder.finish_restore())
        .map_err(failed)?;
    Ok(revision)
}
