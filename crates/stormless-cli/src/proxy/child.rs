//! The proxy as a child of the Python or Node package.
//!
//! | Stream | The parent connects it to |
//! |---|---|
//! | stdin | A pipe that it never writes to. The system closes that however the parent ends. |
//! | stdout | Its own stderr. |
//! | stderr | A pipe, from which it reads `ready`, or else why the proxy has not started. |

use std::{
    fs,
    path::{Path, PathBuf},
};

/// Tells the parent that the proxy is serving, and waits until the parent has ended.
pub async fn until_parent_ends() {
    crate::log::say(format_args!("ready"));
    // This closes the parent's pipe, and sends the log where the parent's goes.
    #[cfg(unix)]
    if rustix::stdio::dup2_stderr(std::io::stdout()).is_err() {
        return;
    }
    let _ = tokio::io::copy(&mut tokio::io::stdin(), &mut tokio::io::sink()).await;
}

/// The private folder that the parent has made for the socket. A parent that was killed cannot remove it.
pub struct Folder(PathBuf);

impl Folder {
    pub fn of(socket: &Path) -> Self {
        Self(socket.into())
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        // The Node package puts its root certificates there.
        let _ = fs::remove_file(self.0.with_file_name("roots.pem"));
        let _ = self.0.parent().map(fs::remove_dir);
    }
}
