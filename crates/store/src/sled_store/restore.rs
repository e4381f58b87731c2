//! Replacing all that a folder holds. A marker keeps the folder from being served until that is complete.

use std::path::Path;

use super::database::Database;
use super::disk::Disk;
use super::folder::Folder;
use super::record;
use super::space::SpaceChange;
use crate::table::{FIRST_REVISION, Row};
use crate::{Existing, Image, OpenError, Priority, RestoreError, Revision};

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
    let (mut database, _) = Database::open(folder).map_err(failed)?;
    let mut entries = image.entries.into_iter().peekable();
    // At least once, since an image without entries moves the revision too.
    loop {
        let (mut space, mut rows) = (database.space().map_err(failed)?, Vec::new());
        while let Some((key, value)) = entries.next_if(|_| !space.is_flush_due()) {
            space.take(
                &SpaceChange::default().and((0, record::chunk_count(key.len(), value.len()))),
                Priority::Normal,
            )?;
            rows.push((key, Row { value, revision }));
        }
        database.write(rows.iter().map(|(key, row)| (key, Some(row))), revision, revision).map_err(failed)?;
        if entries.peek().is_none() {
            break;
        }
    }
    database.folder().finish_restore().map_err(failed)?;
    Ok(revision)
}
