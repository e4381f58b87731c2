use super::of_text;

/// A format, texts that Kubernetes 1.34 takes for it, and texts that it refuses. `|` separates the texts.
const CASES: &[(&str, &str, &str)] = &[
    ("bsonobjectid", "507f1f77bcf86cd799439011", "507f"),
    (
        "uri",
        "https://[::1]:80/a b?c#d|*|//a b|http:a%zz|/a?%zz|http://%c3%bc.de|http://[fe80::1%25en0]|http://u@@a",
        "example.com|http://#part|http://a#b|/a#%zz|http://[a]|http://[1.2.3.4]|http://ü@a|http://%41.de|http://a:b|",
    ),
    (
        "email",
        "A B <a.b@example.com>|a@b (c)|a@[::1]| a@b |g: a@b;|\"a b\"@c|é@é",
        "a..b@example.com|a@[x]|a@b>|<a@b|a@b, c@d|g:;|a @b",
    ),
    ("hostname", "a-b.example.com|a-|a+b|😀.com|1", "a_b|ab-c|a.b|a.b1|1.2.3.4|a.com.|a-.com|"),
    ("ipv4", "10.0.0.1|01.2.3.4|::ffff:01.2.3.4", "::1|+1.2.3.4"),
    ("ipv6", "::1", "10.0.0.1|fe80::1%eth0|00001::"),
    ("cidr", "10.0.0.1/8|1.2.3.4/08|::ffff:1.2.3.4/120|00001::/8", "10.0.0.0/33|1.2.3.4/+8"),
    ("mac", "00:00:5e:00:53:01", "00:00:5e"),
    ("uuid3", "9b1deb4d-3b7d-3bad-0bdd-2b0d7b3dcb6d", "9b1deb4d-3b7d-4bad-8bdd-2b0d7b3dcb6d"),
    (
        "uuid4",
        "9b1deb4d-3b7d-4bad-9bdd-2b0d7b3dcb6d",
        "9b1deb4d-3b7d-1bad-9bdd-2b0d7b3dcb6d|9b1deb4d-3b7d-4bad-cbdd-2b0d7b3dcb6d",
    ),
    ("isbn", "0-8044-2957-X|978\t0321751041", "978-0321751042"),
    ("creditcard", "4111 1111 1111 1111|4111x1111.1111/1111", "4111 1111 1111 1112|0000000000000000"),
    ("ssn", "123-45-6789", "123"),
    ("hexcolor", "#fa0", "#fa"),
    ("rgbcolor", "rgb(0, 10,255)", "rgb(0,0,256)|rgb(01,2,3)|rgb(+1,2,3)"),
    ("byte", "YQ==|YR==", "YQ|====|"),
    ("date", "9999-12-31|0000-01-01", "2023-02-29|20240101"),
    (
        "date-time",
        "9999-12-31T23:59:59.5Z|2024-01-01t00:00:00,1234567890123z|2024-01-01T00:00:00+99:99",
        "2024-01-01 00:00:00|2024-01-01T00:00:00|9999-01-01T25:00:00Z|2024-01-01T23:59:60Z",
    ),
    ("duration", "2 weeks|-1.5h30m|P1D|1h,30m|1 µs|99999999999999999h", "10|1 hrs|1y|99999999999999999999h|"),
];

#[test]
fn each_format_takes_what_kubernetes_takes() {
    for (format, good, bad) in CASES {
        let fits = of_text(format).unwrap();
        good.split('|').for_each(|text| assert!(fits(text), "{format} refuses {text:?}"));
        bad.split('|').for_each(|text| assert!(!fits(text), "{format} takes {text:?}"));
    }
}
