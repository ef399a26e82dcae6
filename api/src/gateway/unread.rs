//! Ending a response that its client has stopped reading. It would hold a slot and the upstream for ever.

use std::cell::{Cell, RefCell};
use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::Stream;
use tokio::task::JoinHandle;
use tokio::time::Instant;

struct Shared<S> {
    body: RefCell<Option<Pin<Box<S>>>>,
    /// Unset while the client is the one that waits.
    unread_since: Cell<Option<Instant>>,
}

/// A body that is dropped once nobody has asked for its next piece for too long.
pub struct WhileRead<S> {
    shared: Rc<Shared<S>>,
    /// A body that nobody polls cannot time itself.
    watchdog: JoinHandle<()>,
}

impl<S: 'static> WhileRead<S> {
    pub fn new(body: S, patience: Duration) -> Self {
        let shared = Rc::new(Shared { body: Some(Box::pin(body)).into(), unread_since: Some(Instant::now()).into() });
        let watched = Rc::downgrade(&shared);
        let watchdog = actix_web::rt::spawn(async move {
            let mut pause = patience;
            while !pause.is_zero() {
                tokio::time::sleep(pause).await;
                let unread_since = watched.upgrade().and_then(|shared| shared.unread_since.get());
                pause = patience.saturating_sub(unread_since.map_or(Duration::ZERO, |since| since.elapsed()));
            }
            drop(watched.upgrade().map(|shared| shared.body.take()));
        });
        Self { shared, watchdog }
    }
}

impl<T, S: Stream<Item = io::Result<T>>> Stream for WhileRead<S> {
    type Item = S::Item;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let polled = match &mut *self.shared.body.borrow_mut() {
            Some(body) => body.as_mut().poll_next(context),
            None => Poll::Ready(Some(Err(io::ErrorKind::TimedOut.into()))),
        };
        self.shared.unread_since.set(polled.is_ready().then(Instant::now));
        polled
    }
}

impl<S> Drop for WhileRead<S> {
    fn drop(&mut self) {
        self.watchdog.abort();
    }
}
