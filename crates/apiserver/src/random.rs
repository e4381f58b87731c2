//! The server's random numbers. They all come from one generator, so that a simulation replays from its seed.

use std::{ops::Range, sync::Arc};

use flyball_api::names::GENERATED_ALPHABET;
use parking_lot::Mutex;

#[derive(Clone)]
pub struct Random(Arc<Mutex<fastrand::Rng>>);

impl Random {
    pub const SUFFIX_LENGTH: usize = 5;

    pub fn new(generator: fastrand::Rng) -> Self {
        Self(Arc::new(Mutex::new(generator)))
    }

    pub fn number(&self, range: Range<u32>) -> u32 {
        self.0.lock().u32(range)
    }

    /// The end of a generated name.
    pub fn suffix(&self) -> String {
        let mut generator = self.0.lock();
        let character = |_| char::from(GENERATED_ALPHABET[generator.usize(..GENERATED_ALPHABET.len())]);
        (0..Self::SUFFIX_LENGTH).map(character).collect()
    }

    pub fn uid(&self) -> String {
        uuid::Builder::from_random_bytes(self.0.lock().u128(..).to_le_bytes()).into_uuid().to_string()
    }
}
