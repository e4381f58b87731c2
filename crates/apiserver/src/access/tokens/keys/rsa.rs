//! An RSA key of 2048 bits that follows from a secret.
//!
//! So every API server of a cluster, and one that is restored from any backup, has the same key without a file for
//! it. Others hold its public half, so the result for a secret must never change. Only the search for primes is
//! here: `ring` checks the key, and does all the signing.

use num_bigint::BigUint;
use ring::hkdf::{HKDF_SHA256, KeyType, Prk, Salt};

const SALT: &[u8] = b"flyball service account tokens, RSA";
const EXPONENT: u32 = 65_537;
const PRIME_BYTES: usize = 128;
/// Dividing by the odd numbers below this rules out six candidates in seven, and costs far less than a power.
const MAX_TRIAL_DIVISOR: u32 = 4_000;
/// Nobody chooses the candidates. A random composite of this size all but never passes even one round.
const WITNESSES: [u32; 8] = [2, 3, 5, 7, 11, 13, 17, 19];

/// Numbers are big-endian.
pub struct KeyPair {
    pub modulus: Vec<u8>,
    pub exponent: Vec<u8>,
    /// The `RSAPrivateKey` of RFC 8017.
    pub private_der: Vec<u8>,
}

pub fn derive(secret: &[u8]) -> KeyPair {
    let seed = Salt::new(HKDF_SHA256, SALT).extract(secret);
    let mut primes = (0..).map(|index| candidate(&seed, index)).filter(is_suitable_prime);
    let [p, q] = [(); 2].map(|()| primes.next().expect("about one candidate in 355 is prime"));

    let (n, e) = (&p * &q, BigUint::from(EXPONENT));
    let (p_less_one, q_less_one) = (&p - 1u32, &q - 1u32);
    let d =
        e.modinv(&(&p_less_one * &q_less_one)).expect("the exponent is prime, and divides neither factor");
    let q_inverse = q.modinv(&p).expect("two random primes differ");
    let version = BigUint::ZERO;
    let fields = [&version, &n, &e, &d, &p, &q, &(&d % p_less_one), &(&d % q_less_one), &q_inverse];
    let private_der = yasna::construct_der(|writer| {
        writer.write_sequence(|list| {
            fields.iter().for_each(|field| list.next().write_bigint_bytes(&field.to_bytes_be(), true));
        });
    });
    KeyPair { modulus: n.to_bytes_be(), exponent: e.to_bytes_be(), private_der }
}

/// The two highest bits are set so that a product has its full length, and the two lowest for [`is_suitable_prime`].
fn candidate(seed: &Prk, index: u64) -> BigUint {
    struct Length;
    impl KeyType for Length {
        fn len(&self) -> usize {
            PRIME_BYTES
        }
    }
    let mut bytes = [0; PRIME_BYTES];
    seed.expand(&[&index.to_be_bytes()], Length)
        .and_then(|output| output.fill(&mut bytes))
        .expect("HKDF gives up to 8160 bytes");
    bytes[0] |= 0b1100_0000;
    bytes[PRIME_BYTES - 1] |= 0b11;
    BigUint::from_bytes_be(&bytes)
}

/// The Miller-Rabin test, which takes one power for each witness when the number is 3 modulo 4.
fn is_suitable_prime(number: &BigUint) -> bool {
    let (one, less_one, half) = (BigUint::from(1u32), number - 1u32, number >> 1u32);
    let passes = |witness: u32| [&one, &less_one].contains(&&BigUint::from(witness).modpow(&half, number));
    (3..MAX_TRIAL_DIVISOR).step_by(2).all(|divisor| number % divisor != BigUint::ZERO)
        && number % EXPONENT != one
        && WITNESSES.into_iter().all(passes)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The expected bytes come from a separate program, whose primes OpenSSL confirmed.
    #[test]
    fn a_secret_always_gives_the_same_valid_key() {
        let key = derive(b"secret");
        assert_eq!(ring::rsa::KeyPair::from_der(&key.private_der).unwrap().public().modulus_len(), 256);
        assert_eq!(key.modulus[..8], [199, 189, 137, 50, 247, 112, 59, 116]);
    }
}
