//! Part of an answer: small pieces are copied into one buffer, and large ones are shared with the cache.

use bytes::Bytes;

#[derive(Default)]
pub struct Rope {
    /// Everything but the shared pieces. Append to it freely.
    pub copied: Vec<u8>,
    /// Each with the offset in `copied` at which it belongs.
    shared: Vec<(usize, Bytes)>,
    shared_length: usize,
}

impl Rope {
    /// A smaller piece is cheaper to copy than to send as a frame of its own.
    pub const MIN_SHARED_BYTES: usize = 16 << 10;

    /// With room for what is copied of one object's answer.
    pub fn for_object_of(stored_bytes: usize) -> Self {
        const ADDED_BYTES: usize = 256;
        Vec::with_capacity(stored_bytes.min(Self::MIN_SHARED_BYTES) + ADDED_BYTES).into()
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.copied.extend_from_slice(bytes);
    }

    pub fn push_shared(&mut self, bytes: Bytes) {
        self.shared_length += bytes.len();
        self.shared.push((self.copied.len(), bytes));
    }

    pub fn len(&self) -> usize {
        self.copied.len() + self.shared_length
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn shared(&self) -> impl Iterator<Item = &Bytes> {
        self.shared.iter().map(|(_, bytes)| bytes)
    }

    pub fn into_vec(self) -> Vec<u8> {
        if self.shared.is_empty() {
            return self.copied;
        }
        let mut pieces = self.into_reversed_pieces();
        pieces.reverse();
        pieces.concat()
    }

    /// The last piece first, so that they can be popped in order. None is empty.
    pub fn into_reversed_pieces(self) -> Vec<Bytes> {
        let mut copied = Bytes::from(self.copied);
        let mut pieces = Vec::with_capacity(2 * self.shared.len() + 1);
        for (offset, shared) in self.shared.into_iter().rev() {
            pieces.extend([copied.split_off(offset), shared]);
        }
        pieces.push(copied);
        pieces.retain(|piece| !piece.is_empty());
        pieces
    }
}

impl From<Vec<u8>> for Rope {
    fn from(copied: Vec<u8>) -> Self {
        Self { copied, ..Self::default() }
    }
}

impl From<Bytes> for Rope {
    fn from(bytes: Bytes) -> Self {
        let mut rope = Self::default();
        rope.push_shared(bytes);
        rope
    }
}
