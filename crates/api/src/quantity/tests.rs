use proptest::{prelude::*, test_runner::RngSeed};

use super::*;

fn quantity(text: &str) -> Quantity {
    text.parse().unwrap()
}

#[test]
fn prints_in_canonical_form() {
    for (text, canonical) in [
        ("0.1Gi", "107374182400m"),
        ("1.5Gi", "1536Mi"),
        ("1024Mi", "1Gi"),
        ("0.5Ki", "512"),
        ("1000m", "1"),
        ("0.5", "500m"),
        (".5", "500m"),
        ("+12000", "12k"),
        ("-1.5M", "-1500k"),
        ("1e3", "1e3"),
        ("1e+06", "1e6"),
        ("15E-1", "1500e-3"),
        ("2E", "2E"),
        ("0Gi", "0"),
        ("0.1n", "1n"),
        ("1e-2000", "1e-9"),
        ("100Ei", "9223372036854775807"),
    ] {
        assert_eq!(quantity(text).to_string(), canonical, "{text}");
    }
}

#[test]
fn refuses_what_is_no_quantity() {
    for text in ["", "1K", "1 Gi", "1gi", "1.2.3", "1e", "1e1.5", "--1", "0x10", "１"] {
        assert_eq!(text.parse::<Quantity>(), Err(QuantityError::Malformed), "{text}");
    }
    for text in ["1e9223372036854775807", "1e30", &"9".repeat(100_000)] {
        assert_eq!(text.parse::<Quantity>(), Err(QuantityError::OutOfRange));
    }
}

#[test]
fn rounds_away_from_zero() {
    assert_eq!((quantity("1001m").units(), quantity("-1u").millis()), (2, -1));
    assert_eq!(quantity("1e25").units(), i64::MAX);
}

#[test]
fn a_sum_keeps_the_notation() {
    assert_eq!(["1Gi", "512Mi"].map(quantity).into_iter().sum::<Quantity>().to_string(), "1536Mi");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn printing_keeps_the_amount(text in "-?[0-9]{1,9}(\\.[0-9]{0,9})?([numkMGTPE]|[KMGTPE]i|e-?[0-9])?") {
        let printed = quantity(&text).to_string();
        prop_assert_eq!(quantity(&printed), quantity(&text));
    }

    #[test]
    fn sums_are_exact(a in -1_i64 << 40..1 << 40, b in -1_i64 << 40..1 << 40) {
        let sum = quantity(&format!("{a}m")) + quantity(&format!("{b}Ki"));
        prop_assert_eq!(sum.millis(), a + b * 1_024_000);
    }
}
