//! One call's connection to the upstream. It writes and reads at once, because an upstream may answer, or stream its
//! answer, before it has the whole request; awc's client reads only after the last byte is written.

use std::cell::Cell;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use actix_web::error::PayloadError;
use actix_web::web::{Bytes, BytesMut};
use futures_util::stream::LocalBoxStream;
use futures_util::{FutureExt, StreamExt};
use tokio::io::{AsyncReadExt, AsyncWriteExt, ReadHalf, WriteHalf};
use tokio::task::JoinHandle;
use tokio::time::Instant;

use crate::platform::outbound::Socket;

const READ_BYTES: usize = 32 << 10;

/// What the client sends after the request's head.
pub struct Upload {
    pub pieces: LocalBoxStream<'static, Result<Bytes, PayloadError>>,
    pub chunked: bool,
}

/// What an upload is waiting for, or how it ended. It tells whose fault a failure is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    AwaitsUpstream,
    AwaitsClient,
    BrokeOff,
}

pub struct Wire {
    /// Read, and not yet decoded.
    pub input: BytesMut,
    reader: ReadHalf<Socket>,
    shared: Rc<Shared>,
    sending: Sending,
}

struct Shared {
    /// Here whenever everything has been written.
    writer: Cell<Option<WriteHalf<Socket>>>,
    active_at: Cell<Instant>,
    stage: Cell<Stage>,
}

struct Sending(Option<JoinHandle<()>>);

impl Drop for Sending {
    fn drop(&mut self) {
        self.0.iter().for_each(JoinHandle::abort);
    }
}

impl Wire {
    pub fn new(socket: Socket) -> Self {
        let (reader, writer) = tokio::io::split(socket);
        let (writer, active_at, stage) = (Some(writer).into(), Instant::now().into(), Stage::AwaitsUpstream.into());
        Self {
            input: BytesMut::new(),
            reader,
            shared: Rc::new(Shared { writer, active_at, stage }),
            sending: Sending(None),
        }
    }

    /// Writes in a task of its own, so that a client which is not reading can still write. If writing fails, reading
    /// tells why: the upstream has answered early, or is gone.
    pub fn send(&mut self, head: BytesMut, upload: Option<Upload>) {
        let shared = self.shared.clone();
        self.sending = Sending(Some(actix_web::rt::spawn(async move {
            let Some(mut writer) = shared.writer.take() else { return };
            match write(&mut writer, head, upload, &shared).await {
                Ok(()) => shared.writer.set(Some(writer)),
                Err(_) => drop(writer.shutdown().await),
            }
        })));
    }

    /// Adds to `input`; false at the end. It times out once neither direction has moved for `patience`.
    pub async fn read(&mut self, patience: Duration) -> io::Result<bool> {
        self.shared.active_at.set(Instant::now());
        self.input.reserve(READ_BYTES);
        loop {
            let deadline = self.shared.active_at.get() + patience;
            match tokio::time::timeout_at(deadline, self.reader.read_buf(&mut self.input)).await {
                Ok(read) => return Ok(read? > 0),
                Err(_) if self.shared.active_at.get().elapsed() < patience => {}
                Err(_) => return Err(io::ErrorKind::TimedOut.into()),
            }
        }
    }

    pub fn stage(&self) -> Stage {
        self.shared.stage.get()
    }

    /// The connection, if nothing is left over in either direction.
    pub fn into_socket(self) -> Option<Socket> {
        let writer = self.shared.writer.take().filter(|_| self.input.is_empty())?;
        Some(self.reader.unsplit(writer))
    }
}

async fn write(
    writer: &mut WriteHalf<Socket>,
    mut output: BytesMut,
    upload: Option<Upload>,
    shared: &Shared,
) -> io::Result<()> {
    let mut flush = async |output: &mut BytesMut| {
        writer.write_all(output).await?;
        output.clear();
        shared.active_at.set(Instant::now());
        writer.flush().await
    };
    let Some(Upload { mut pieces, chunked }) = upload else {
        return flush(&mut output).await;
    };
    loop {
        // What is at hand goes out in one write, and nothing is kept back while the client is silent.
        let at_hand = if output.len() < READ_BYTES { pieces.next().now_or_never() } else { None };
        let piece = match at_hand {
            Some(piece) => piece,
            None => {
                flush(&mut output).await?;
                shared.stage.set(Stage::AwaitsClient);
                pieces.next().await
            }
        };
        shared.stage.set(Stage::AwaitsUpstream);
        match piece {
            Some(Ok(piece)) if chunked && !piece.is_empty() => {
                let size = format!("{:x}\r\n", piece.len());
                [size.as_bytes(), &piece, b"\r\n"].iter().for_each(|part| output.extend_from_slice(part));
            }
            Some(Ok(piece)) => output.extend_from_slice(&piece),
            Some(Err(error)) => {
                shared.stage.set(Stage::BrokeOff);
                return Err(io::Error::other(error.to_string()));
            }
            None => {
                output.extend_from_slice(if chunked { b"0\r\n\r\n" } else { b"" });
                return flush(&mut output).await;
            }
        }
    }
}
