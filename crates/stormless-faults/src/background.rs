//! A thread with a runtime of its own.

use std::{io, thread::JoinHandle};

use tokio::sync::oneshot;

/// Dropping it ends the work and every task that the work has spawned.
pub(crate) struct Background(Option<(oneshot::Sender<()>, JoinHandle<()>)>);

impl Background {
    pub(crate) fn run(work: impl Future + Send + 'static) -> io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (stop, stopped) = oneshot::channel();
        let thread =
            std::thread::Builder::new().name("stormless-faults".into()).spawn(move || {
                runtime.block_on(async {
                    tokio::select! {
                        _ = work => {}
                        _ = stopped => {}
                    }
                });
            })?;
        Ok(Self(Some((stop, thread))))
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}
