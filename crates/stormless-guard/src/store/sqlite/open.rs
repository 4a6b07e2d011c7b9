//! Opens the file, and writes nothing to it until it is known to be ours.

use std::{
    fs, io,
    path::Path,
    time::{Duration, Instant},
};

use rusqlite::{Connection, ErrorCode, OpenFlags, TransactionBehavior, config::DbConfig};

use crate::store::{
    StoreError,
    row::{FORMAT, check_format},
};

/// "STRM", in the file's header.
const APPLICATION_ID: i64 = 0x5354_524d;
/// How long to wait for another process's lock. It is below the guard's own limit.
const BUSY_TIMEOUT: Duration = Duration::from_secs(4);

const CORRUPT: &str = "it is corrupt; restore it from a backup";

const SCHEMA: &str = "
CREATE TABLE keys (
    id BLOB NOT NULL UNIQUE,
    token BLOB NOT NULL,
    state TEXT NOT NULL,
    claimed_at INTEGER NOT NULL,
    ends_at INTEGER NOT NULL,
    request TEXT NOT NULL,
    answer BLOB
) STRICT;
CREATE INDEX keys_by_expiry ON keys (ends_at) WHERE state <> 'running';
CREATE INDEX keys_claimed ON keys (id) WHERE state = 'running';";

/// The records whose response starts with the status 307, 308, 408, 429, or any from 500. Every write
/// evaluates this, and for `IN` SQLite would build a temporary table each time.
pub(super) const IS_DOUBTFUL: &str = "(answer >= x'0133' AND (answer < x'0135' OR answer >= x'01f4'
    OR (answer >= x'0198' AND answer < x'0199') OR (answer >= x'01ad' AND answer < x'01ae')))";

pub(super) fn connection(path: &Path) -> Result<Connection, StoreError> {
    // An absolute path is never one of SQLite's special names, such as `:memory:`.
    let path = std::path::absolute(path).map_err(StoreError::new)?;
    create_private(&path).map_err(StoreError::new)?;
    let mut db = Connection::open_with_flags(
        &path,
        OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX,
    )
    .map_err(StoreError::new)?;
    match prepare(&mut db, &path) {
        Ok(checked) => checked.map(|()| db),
        Err(error) if error.sqlite_error_code() == Some(ErrorCode::NotADatabase) => {
            Err(StoreError::new("it is not a SQLite database"))
        }
        Err(error) if error.sqlite_error_code() == Some(ErrorCode::DatabaseCorrupt) => {
            Err(StoreError::new(CORRUPT))
        }
        Err(error) => Err(super::writer::failed(error)),
    }
}

fn prepare(db: &mut Connection, path: &Path) -> rusqlite::Result<Result<(), StoreError>> {
    db.busy_timeout(BUSY_TIMEOUT)?;
    db.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    if identify(db)?.is_none() {
        // Write the application id before WAL is on, so that it is in the main file. Another
        // process may get there first.
        let transaction = db.transaction_with_behavior(TransactionBehavior::Immediate)?;
        if identify(&transaction)?.is_none() {
            transaction.execute_batch(&format!(
                "{SCHEMA} PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {FORMAT};"
            ))?;
        }
        transaction.commit()?;
    }
    let checked = match identify(db)? {
        Some((APPLICATION_ID, format)) => check_format(format),
        _ => Err(StoreError::new("it is another program's database")),
    };
    if checked.is_err() {
        return Ok(checked);
    }
    // A store that has lost a key, if only from its index, would run it again.
    if db.query_row("PRAGMA integrity_check(1)", [], |row| row.get::<_, String>(0))? != "ok" {
        return Ok(Err(StoreError::new(CORRUPT)));
    }
    db.prepare("SELECT id FROM keys")?;
    if let Err(error) = make_private(path) {
        return Ok(Err(StoreError::new(format!("it cannot be made private: {error}"))));
    }
    db.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, false)?;
    db.execute_batch(
        "PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA journal_size_limit = 67108864;",
    )?;
    // Keys are hashes, so each write changes a random page of the index. A checkpoint every 16 MiB, and
    // not every 4, copies each such page less often. A statement's undo log needs no file.
    db.execute_batch("PRAGMA wal_autocheckpoint = 4000; PRAGMA temp_store = MEMORY;")?;
    // A file from an older version lacks this index. SQLite maintains it for that version too.
    db.execute_batch(&format!(
        "CREATE INDEX IF NOT EXISTS keys_doubtful ON keys (id) WHERE {IS_DOUBTFUL}"
    ))?;
    let started = Instant::now();
    loop {
        // Changing the journal does not wait for other openers by itself.
        match db.query_row("PRAGMA journal_mode = WAL", [], |row| row.get::<_, String>(0)) {
            Ok(mode) if mode == "wal" => return Ok(Ok(())),
            Ok(_) => {
                return Ok(Err(StoreError::new("its file system does not support SQLite's WAL")));
            }
            Err(error)
                if error.sqlite_error_code() == Some(ErrorCode::DatabaseBusy)
                    && started.elapsed() < BUSY_TIMEOUT =>
            {
                std::thread::sleep(Duration::from_millis(10));
            }
            Err(error) => return Err(error),
        }
    }
}

/// The application id and the format, unless the database is new.
fn identify(db: &Connection) -> rusqlite::Result<Option<(i64, i64)>> {
    const SQL: &str = "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_schema) FROM pragma_application_id, pragma_user_version";
    let (id, format, objects): (i64, i64, i64) = db.query_row(SQL, [], |row| row.try_into())?;
    Ok(((id, format, objects) != (0, 0, 0)).then_some((id, format)))
}

/// A file that exists is not opened here: closing it would drop this process's SQLite locks on it.
fn create_private(path: &Path) -> io::Result<()> {
    let mut options = fs::File::options();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    match options.write(true).create_new(true).open(path) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
        _ => Ok(()),
    }
}

/// Stored answers are as secret as the service's data.
fn make_private(path: &Path) -> io::Result<()> {
    #[cfg(unix)]
    for suffix in ["", "-wal", "-shm"] {
        use std::os::unix::fs::PermissionsExt;

        let mut name = fs::canonicalize(path)?.into_os_string();
        name.push(suffix);
        if fs::metadata(&name).is_ok_and(|about| about.permissions().mode() & 0o077 != 0) {
            fs::set_permissions(name, fs::Permissions::from_mode(0o600))?;
        }
    }
    Ok(())
}
