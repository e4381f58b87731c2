//! What a caller has yet to read: the bytes that are encoded and not sent. Bytes that several of its answers share
//! count once.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use bytes::Bytes;
use flyball_api::ApiError;
use parking_lot::Mutex;
use tokio::{sync::Notify, time::timeout};

use super::{QUEUE_TIMEOUT, too_many};
use crate::rope::Rope;

/// For one flow. It is some hundreds of streams with full send buffers, or 32 full pages over gRPC.
const MAX_UNREAD_BYTES: usize = 64 << 20;

#[derive(Default)]
pub struct UnreadAnswers {
    bytes: AtomicUsize,
    /// How often each shared piece is held.
    shared: Mutex<HashMap<Piece, usize>>,
    has_room: Notify,
}

/// An address and a length.
type Piece = (usize, usize);

impl UnreadAnswers {
    /// Holds up a new request while its caller has too much to read.
    pub async fn admit(&self) -> Result<(), ApiError> {
        timeout(QUEUE_TIMEOUT, self.room()).await.map_err(|_| too_many("unread answers"))
    }

    pub fn is_full(&self) -> bool {
        self.bytes.load(SeqCst) >= MAX_UNREAD_BYTES
    }

    pub async fn room(&self) {
        while self.is_full() {
            let has_room = self.has_room.notified();
            if self.is_full() {
                has_room.await;
            }
        }
    }

    /// Returns the pieces of `rope`, the last one first. They count until the connection has dropped them.
    pub fn charge(self: &Arc<Self>, rope: Rope) -> Vec<Bytes> {
        let copied = rope.copied.len();
        let shared: Vec<Piece> = rope.shared().map(|bytes| (bytes.as_ptr().addr(), bytes.len())).collect();
        let mut pieces = rope.into_reversed_pieces();
        let Some(last) = pieces.first_mut() else { return pieces };
        let mut added = copied;
        for &piece in &shared {
            let holders = *self.shared.lock().entry(piece).and_modify(|count| *count += 1).or_insert(1);
            added += if holders == 1 { piece.1 } else { 0 };
        }
        self.bytes.fetch_add(added, SeqCst);
        *last = Bytes::from_owner(LastPiece {
            bytes: std::mem::take(last),
            answers: self.clone(),
            copied,
            shared,
        });
        pieces
    }
}

/// The last piece of a rope. The connection drops pieces in order, so this one holds the charge for them all.
struct LastPiece {
    bytes: Bytes,
    answers: Arc<UnreadAnswers>,
    copied: usize,
    shared: Vec<Piece>,
}

impl AsRef<[u8]> for LastPiece {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for LastPiece {
    fn drop(&mut self) {
        let (answers, mut freed) = (&self.answers, self.copied);
        for piece in &self.shared {
            let mut shared = answers.shared.lock();
            match shared.get_mut(piece) {
                Some(holders @ 2..) => *holders -= 1,
                _ => freed += shared.remove(piece).map_or(0, |_| piece.1),
            }
        }
        let before = answers.bytes.fetch_sub(freed, SeqCst);
        if before >= MAX_UNREAD_BYTES && before - freed < MAX_UNREAD_BYTES {
            answers.has_room.notify_waiters();
        }
    }
}
