//! Replaces files atomically: after any crash, a path holds all of its old content or all of the new.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use crate::error::{Error, Result};

const STAGED_PREFIX: &str = ".partial-gcnn-";

/// Replaces `path` with what `write` writes. If that fails, `path` is untouched and nothing is left behind.
pub(crate) fn replace(path: &Path, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let staged = Staged::new(path)?;
    staged.write(write)?;
    staged.commit()
}

/// A hidden file beside its destination. It is deleted unless it is committed: when dropped or, if the process is
/// killed, by the next one that is made in its folder.
pub(crate) struct Staged {
    file: NamedTempFile,
    destination: PathBuf,
}

impl Staged {
    pub fn new(destination: &Path) -> Result<Staged> {
        remove_abandoned(folder_of(destination));
        // Opened by us because tempfile's own files are private to their owner, whatever the umask.
        let file = tempfile::Builder::new()
            .prefix(STAGED_PREFIX)
            .make_in(folder_of(destination), |path| File::create_new(path))
            .map_err(Error::io(destination))?;
        // Where files cannot be locked, `remove_abandoned` cannot lock this one either, and leaves it.
        let _ = file.as_file().try_lock();
        Ok(Staged { file, destination: destination.to_owned() })
    }

    /// One that has on the disk all that `write` writes.
    pub fn holding(destination: &Path, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<Staged> {
        let staged = Staged::new(destination)?;
        staged.write(write)?;
        staged.sync()?;
        Ok(staged)
    }

    /// Open for reading and writing.
    pub fn file(&self) -> &File {
        self.file.as_file()
    }

    /// Appends what `write` writes.
    pub fn write(&self, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        let mut writer = BufWriter::new(self.file());
        write(&mut writer).and_then(|()| writer.flush()).map_err(Error::io(&self.destination))
    }

    pub fn sync(&self) -> Result<()> {
        sync(self.file(), &self.destination)
    }

    /// Waits until the content is on the disk, then moves it into place.
    pub fn commit(self) -> Result<()> {
        let failed = Error::io(&self.destination);
        self.sync()?;
        let file = self.file.persist(&self.destination).map_err(|refusal| failed(refusal.error))?;
        // A clone of the handle would keep the lock.
        let _ = file.unlock();
        // This only makes the new name outlast a power cut, and some file systems cannot do it.
        let _ = File::open(folder_of(&self.destination)).and_then(|folder| folder.sync_all());
        Ok(())
    }
}

/// Waits until `file` is on the disk, as far as the file system can tell. A full disk may show only now.
pub(crate) fn sync(file: &File, path: &Path) -> Result<()> {
    match file.sync_all() {
        Err(cause) if is_unsupported(&cause) => Ok(()),
        result => result.map_err(Error::io(path)),
    }
}

/// Network shares may lack `fsync`, and on macOS its strong form `F_FULLFSYNC`, which Rust asks for.
fn is_unsupported(error: &io::Error) -> bool {
    #[cfg(unix)]
    if [Some(libc::ENOTSUP), Some(libc::ENOTTY)].contains(&error.raw_os_error()) {
        return true;
    }
    matches!(error.kind(), io::ErrorKind::Unsupported | io::ErrorKind::InvalidInput)
}

/// Deletes the files that killed processes had staged in `folder`. Nobody else may be writing there.
pub(crate) fn remove_leftovers(folder: &Path) -> Result<()> {
    staged_in(folder).try_for_each(|path| fs::remove_file(&path).map_err(Error::io(&path)))
}

/// As [`remove_leftovers`] where others may be writing. A writer locks its file before the first byte, so one that has
/// bytes and no lock has no writer.
fn remove_abandoned(folder: &Path) {
    let is_abandoned = |file: File| file.metadata().is_ok_and(|found| found.len() > 0) && file.try_lock().is_ok();
    for path in staged_in(folder).filter(|path| File::options().write(true).open(path).is_ok_and(is_abandoned)) {
        let _ = fs::remove_file(path);
    }
}

fn staged_in(folder: &Path) -> impl Iterator<Item = PathBuf> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(STAGED_PREFIX)).map(|entry| entry.path())
}

pub(crate) fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_write_keeps_the_old_content_and_leaves_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file");
        replace(&path, |out| out.write_all(b"old")).unwrap();
        let error = replace(&path, |out| out.write_all(&[0; 100_000]).and(Err(io::Error::other("disk full"))));
        assert_eq!(error.unwrap_err().to_string(), format!("{}: disk full", path.display()));
        assert_eq!(fs::read(&path).unwrap(), b"old");
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
        replace(&path, |out| out.write_all(b"new")).unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"new");
    }

    #[test]
    fn a_dead_writers_file_is_removed_and_a_living_ones_is_not() {
        let folder = tempfile::tempdir().unwrap();
        let living = Staged::new(&folder.path().join("living")).unwrap();
        living.write(|out| out.write_all(b"half")).unwrap();
        let [dead, users] = [".partial-gcnn-abc123", ".partial-notes"].map(|name| folder.path().join(name));
        [&dead, &users].into_iter().for_each(|path| fs::write(path, "half").unwrap());
        replace(&folder.path().join("other"), |_| Ok(())).unwrap();
        assert!(!dead.exists() && users.exists());
        living.commit().unwrap();
    }

    #[test]
    fn permissions_are_those_of_an_ordinary_file() {
        let folder = tempfile::tempdir().unwrap();
        let [ordinary, replaced] = ["ordinary", "replaced"].map(|name| folder.path().join(name));
        fs::write(&ordinary, "").unwrap();
        replace(&replaced, |_| Ok(())).unwrap();
        assert_eq!(fs::metadata(replaced).unwrap().permissions(), fs::metadata(ordinary).unwrap().permissions());
    }
}
