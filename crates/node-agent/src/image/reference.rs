//! The names of images: `[REGISTRY/]PATH[:TAG][@DIGEST]`.

pub const DOCKER_HUB: &str = "docker.io";
const MAX_NAME_BYTES: usize = 255;
const MAX_TAG_BYTES: usize = 128;

/// Where an image comes from.
#[derive(Debug, PartialEq)]
pub struct Reference<'a> {
    /// With its port, if it has one.
    pub registry: &'a str,
    pub path: &'a str,
}

impl<'a> Reference<'a> {
    pub fn parse(image: &'a str) -> Result<Self, &'static str> {
        let (tagged, digest) = image.split_once('@').map_or((image, None), |(name, it)| (name, Some(it)));
        let tag = tagged.rsplit_once(':').filter(|(_, tag)| !tag.contains('/'));
        let name = tag.map_or(tagged, |(name, _)| name);
        let is_host = |first: &str| {
            first == "localhost" || first.contains(['.', ':']) || first.contains(char::is_uppercase)
        };
        let (registry, path) =
            name.split_once('/').filter(|(first, _)| is_host(first)).unwrap_or((DOCKER_HUB, name));
        if name.len() > MAX_NAME_BYTES {
            Err("it is longer than 255 characters")
        } else if path.contains(char::is_uppercase) {
            Err("the repository name must be lowercase")
        } else if is_registry(registry)
            && path.split('/').all(is_component)
            && tag.is_none_or(|(_, tag)| is_tag(tag))
            && digest.is_none_or(is_digest)
        {
            Ok(Self { registry, path })
        } else {
            Err("invalid reference format")
        }
    }
}

fn consists_of(text: &str, punctuation: &str) -> bool {
    !text.is_empty() && text.chars().all(|it| it.is_ascii_alphanumeric() || punctuation.contains(it))
}

fn is_registry(text: &str) -> bool {
    consists_of(text, ".-:[]") && text.parse::<http::uri::Authority>().is_ok()
}

/// Words, joined by a dot, by one or two underscores, or by dashes.
fn is_component(text: &str) -> bool {
    let is_word = |it: char| it.is_ascii_alphanumeric();
    let is_joint = |joint: &str| matches!(joint, "." | "_" | "__") || joint.chars().all(|it| it == '-');
    text.starts_with(is_word) && text.ends_with(is_word) && text.split(is_word).all(is_joint)
}

fn is_tag(text: &str) -> bool {
    consists_of(text, "_.-") && !text.starts_with(['.', '-']) && text.len() <= MAX_TAG_BYTES
}

fn is_digest(text: &str) -> bool {
    text.split_once(':').is_some_and(|(algorithm, hash)| {
        matches!((algorithm, hash.len()), ("sha256", 64) | ("sha384", 96) | ("sha512", 128))
            && hash.chars().all(|it| matches!(it, '0'..='9' | 'a'..='f'))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_tells_its_registry() {
        let pinned = format!("example.com/a/b:1@sha256:{}", "0".repeat(64));
        for (image, registry, path) in [
            ("nginx", "docker.io", "nginx"),
            ("my-org/web__app:v1.2", "docker.io", "my-org/web__app"),
            ("localhost/a", "localhost", "a"),
            ("127.0.0.1:5000/a", "127.0.0.1:5000", "a"),
            ("[::1]:5000/a:B", "[::1]:5000", "a"),
            (&pinned, "example.com", "a/b"),
        ] {
            assert_eq!(Reference::parse(image), Ok(Reference { registry, path }));
        }
        for image in ["", "Nginx", "a b", "a:", "a:-1", "a//b", "a..b", "-a", "a@sha256:0", "http://a/b", "é"]
        {
            assert!(Reference::parse(image).is_err(), "{image}");
        }
    }
}
