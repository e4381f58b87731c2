//! Content negotiation: which view of an object the client wants, and in which format.

use flyball_api::{ApiError, ErrorReason};
use http::header::ACCEPT;

use super::{Head, list};
use crate::edge::{
    reply::{Format, Style, View},
    table::Include,
};

pub const JSON: &str = "application/json";
pub const YAML: &str = "application/yaml";

/// One entry of an `Accept` header.
pub struct MediaRange<'a>(&'a str);

impl Head {
    pub fn negotiate(&self) -> Result<Style, ApiError> {
        let include = || match self.query.text("includeObject") {
            "" | "Metadata" => Ok(Include::Metadata),
            "None" => Ok(Include::None),
            "Object" => Ok(Include::Object),
            _ => Err(ApiError::bad_request("includeObject must be None, Metadata or Object")),
        };
        let accepted = self.accepted();
        let is_plain = |range: &MediaRange| range.format(false).is_some() && range.conversion().0.is_empty();
        for range in &accepted {
            let Some(format) = range.format(self.query.flag("pretty")) else { continue };
            let view = match range.conversion() {
                ("", _, _) => View::Whole,
                ("Table", "meta.k8s.io", "v1") => View::Table(include()?),
                ("PartialObjectMetadata" | "PartialObjectMetadataList", "meta.k8s.io", "v1") => {
                    View::Metadata
                }
                _ => continue,
            };
            let needs_table = matches!(view, View::Table(_)) && !accepted.iter().any(is_plain);
            return Ok(Style { format, view, needs_table, ..Style::default() });
        }
        Err(not_acceptable(&[JSON, YAML]))
    }

    /// The best first.
    pub fn accepted(&self) -> Vec<MediaRange<'_>> {
        let mut ranges: Vec<_> = list(&self.parts.headers, ACCEPT).map(MediaRange).collect();
        if ranges.is_empty() {
            ranges.push(MediaRange(JSON));
        }
        ranges.sort_by_cached_key(|range| std::cmp::Reverse(range.thousandths()));
        ranges
    }
}

impl MediaRange<'_> {
    pub fn format(&self, pretty: bool) -> Option<Format> {
        match essence(self.0).as_str() {
            JSON | "application/*" | "*/*" => Some(if pretty { Format::PrettyJson } else { Format::Json }),
            YAML => Some(Format::Yaml),
            _ => None,
        }
    }

    /// The kind, group and version to convert to, which are empty for no conversion.
    pub fn conversion(&self) -> (&str, &str, &str) {
        (self.parameter("as"), self.parameter("g"), self.parameter("v"))
    }

    fn thousandths(&self) -> u16 {
        (self.parameter("q").parse().unwrap_or(1_f32) * 1000.0) as u16
    }

    fn parameter(&self, name: &str) -> &str {
        let mut parameters = self.0.split(';').filter_map(|parameter| parameter.trim().split_once('='));
        parameters.find(|&(key, _)| key == name).map_or("", |(_, value)| value)
    }
}

/// A media type without its parameters.
pub fn essence(media_type: &str) -> String {
    media_type.split(';').next().unwrap_or_default().trim().to_ascii_lowercase()
}

pub fn not_acceptable(offers: &[&str]) -> ApiError {
    let message = format_args!("only the following media types are accepted: {}", offers.join(", "));
    ApiError::new(ErrorReason::NotAcceptable, message)
}
