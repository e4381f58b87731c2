//! Reads struct tags from Go sources that gofmt has laid out: one field to a line.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

/// Debian does not package the Go types of CRDs and APIServices, so their facts are kept here.
const UNPACKAGED: &str = include_str!("unpackaged.txt");

pub struct GoField {
    pub pointer: bool,
    pub omit_empty: bool,
    pub omit_zero: bool,
    /// The protobuf numbers of the inlined structs that hold the field, then its own.
    pub numbers: Vec<u32>,
}

impl GoField {
    /// `apiVersion` and `kind`, which protobuf carries in its envelope.
    pub const TYPE_META: Self =
        Self { pointer: false, omit_empty: true, omit_zero: false, numbers: Vec::new() };
}

pub struct Sources {
    root: PathBuf,
    packages: BTreeMap<String, String>,
}

impl Sources {
    pub fn new(root: &Path) -> Self {
        Self { root: root.to_owned(), packages: BTreeMap::new() }
    }

    /// The fields of a struct by their JSON names, with those of inlined structs.
    pub fn fields(&mut self, package: &str, name: &str) -> Result<BTreeMap<String, GoField>> {
        if let Some((_, types)) = UNPACKAGED.split_once(&format!("[{package}]")) {
            return unpackaged_fields(types, name);
        }
        if !self.packages.contains_key(package) {
            let folder = self.root.join(package.replace('.', "/"));
            let text = read_types(&folder).with_context(|| format!("reading {}", folder.display()))?;
            self.packages.insert(package.to_owned(), text);
        }
        struct_fields(&self.packages[package], name, &[])
    }
}

fn read_types(folder: &Path) -> Result<String> {
    let mut text = String::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if entry.file_name().to_string_lossy().starts_with("types") {
            text += &fs::read_to_string(entry.path())?;
        }
    }
    Ok(text)
}

fn struct_fields(source: &str, name: &str, outer_numbers: &[u32]) -> Result<BTreeMap<String, GoField>> {
    let (_, body) = source.split_once(&format!("\ntype {name} struct {{")).context("no such Go struct")?;
    let lines = body.lines().take_while(|line| !line.starts_with('}')).map(str::trim);
    let mut fields = BTreeMap::new();
    for line in lines.filter(|line| !line.starts_with("//")) {
        let (Some((declaration, _)), Some(json), Some(protobuf)) =
            (line.split_once('`'), tag(line, "json"), tag(line, "protobuf"))
        else {
            continue;
        };
        let go_type = declaration.split_whitespace().last().context("a field has no type")?;
        let number = protobuf.get(1).context("a protobuf tag has no number")?.parse()?;
        let numbers = [outer_numbers, &[number]].concat();
        if json[0].is_empty() {
            fields.extend(struct_fields(source, go_type, &numbers)?);
        } else {
            let (omit_empty, omit_zero) = (json.contains(&"omitempty"), json.contains(&"omitzero"));
            let field = GoField { pointer: go_type.starts_with('*'), omit_empty, omit_zero, numbers };
            fields.insert(json[0].to_owned(), field);
        }
    }
    Ok(fields)
}

/// The comma-separated parts of one struct tag.
fn tag<'a>(line: &'a str, name: &str) -> Option<Vec<&'a str>> {
    let (_, rest) = line.split_once(&format!("{name}:\""))?;
    Some(rest.split_once('"')?.0.split(',').collect())
}

fn unpackaged_fields(types: &str, name: &str) -> Result<BTreeMap<String, GoField>> {
    let (_, rest) = types.split_once(&format!("\n{name}:")).context("not in unpackaged.txt")?;
    let words = rest.split_whitespace().take_while(|word| !word.ends_with([':', ']']));
    let fields = words.zip(1..).map(|(word, number)| {
        let (pointer, omit_empty) = (word.starts_with('*'), !word.ends_with('!'));
        let field = GoField { pointer, omit_empty, omit_zero: false, numbers: vec![number] };
        (word.trim_matches(['*', '!']).to_owned(), field)
    });
    Ok(fields.collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn inlined_fields_carry_the_number_of_their_holder() {
        let source = r#"
type Outer struct {
	// Gone string `json:"gone" protobuf:"bytes,9,opt"`
	Name string `json:"name" protobuf:"bytes,1,opt,name=name"`
	Inner `json:",inline" protobuf:"bytes,2,opt,name=inner"`
}
type Inner struct {
	Size *int32 `json:"size,omitempty" protobuf:"varint,7,opt,name=size"`
}
"#;
        let fields = struct_fields(source, "Outer", &[]).unwrap();
        let facts: Vec<_> = fields
            .iter()
            .map(|(name, go)| (name.as_str(), go.pointer, go.omit_empty, &go.numbers[..]))
            .collect();
        assert_eq!(facts, [("name", false, false, &[1][..]), ("size", true, true, &[2, 7])]);
    }
}
