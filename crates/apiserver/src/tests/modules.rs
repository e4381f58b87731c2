//! No modules of this crate import each other, directly or by way of others, except for parents and their children.
//!
//! An import from anywhere inside one module to anywhere inside its sibling counts as a dependency between the two.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::{fs, path::Path};

use proc_macro2::{TokenStream, TokenTree};
use quote::ToTokens;
use syn::{Item, UseTree};

/// A path such as `crate::write::Intent`, or the position of a module, which is empty for the crate's root.
type Segments = Vec<String>;

#[derive(Default)]
struct Module {
    /// Those of its functions, types and constants.
    names: BTreeSet<String>,
    /// By the name that each brings into scope.
    imports: BTreeMap<String, Segments>,
    globs: Vec<Segments>,
    /// Every path that it spells, in imports and in code.
    paths: Vec<Segments>,
}

#[derive(Default)]
struct Crate(BTreeMap<Segments, Module>);

impl Crate {
    /// `read` returns the source of a module. Code under `#[cfg(test)]` is left out.
    fn parse(read: &dyn Fn(&[String]) -> String) -> Self {
        let mut parsed = Self::default();
        parsed.add(Vec::new(), None, read);
        parsed
    }

    fn add(&mut self, position: Segments, inline: Option<Vec<Item>>, read: &dyn Fn(&[String]) -> String) {
        let mut module = Module::default();
        for item in inline.unwrap_or_else(|| syn::parse_file(&read(&position)).unwrap().items) {
            let tokens = item.to_token_stream();
            match item {
                _ if is_for_tests(tokens.clone()) => {}
                Item::Mod(child) => {
                    let inline = child.content.map(|(_, items)| items);
                    self.add(joined(&position, &child.ident), inline, read);
                }
                Item::Use(import) => module.add_import(&[], import.tree),
                item => {
                    module.names.extend(name_of(&item).map(ToString::to_string));
                    module.add_paths(tokens);
                }
            }
        }
        self.0.insert(position, module);
    }

    /// The module that defines what `path` means in the module `from`. Nothing, for another crate's item.
    fn resolve(&self, from: &[String], path: &[String]) -> Option<Segments> {
        let Some((first, rest)) = path.split_first() else { return Some(from.to_vec()) };
        let (module, child) = (&self.0[from], joined(from, first));
        match first.as_str() {
            "crate" => self.resolve(&[], rest),
            "self" => self.resolve(from, rest),
            "super" => self.resolve(&from[..from.len() - 1], rest),
            _ if self.0.contains_key(&child) => self.resolve(&child, rest),
            _ if module.names.contains(first) => Some(from.to_vec()),
            _ => match module.imports.get(first) {
                // Another crate, imported under its own name.
                Some(import) if import[0] == *first => None,
                Some(import) => self.resolve(from, &[import, rest].concat()),
                None => module.globs.iter().filter(|glob| glob[0] != *first).find_map(|glob| {
                    self.resolve(from, glob)
                        .filter(|source| source != from)
                        .and_then(|source| self.resolve(&source, path))
                }),
            },
        }
    }

    /// For each module, the siblings that it depends on, each with one of the imports that make it so.
    fn dependencies(&self) -> BTreeMap<Segments, BTreeMap<Segments, String>> {
        let mut dependencies = BTreeMap::<_, BTreeMap<_, _>>::new();
        for (from, module) in &self.0 {
            for (path, to) in module.paths.iter().filter_map(|path| Some((path, self.resolve(from, path)?))) {
                if let Some(depth) = from.iter().zip(&to).position(|(a, b)| a != b) {
                    let example = || format!("{} uses {}", from.join("::"), path.join("::"));
                    let of_sibling = dependencies.entry(from[..=depth].to_vec()).or_default();
                    of_sibling.entry(to[..=depth].to_vec()).or_insert_with(example);
                }
            }
        }
        dependencies
    }

    /// The shortest cycle through each module that is in any.
    fn cycles(&self) -> BTreeSet<Vec<String>> {
        let dependencies = self.dependencies();
        let through = |start: &Segments| {
            let (mut seen, mut queue) = (BTreeSet::new(), VecDeque::from([(start, Vec::new())]));
            while let Some((module, imports)) = queue.pop_front() {
                for (next, import) in dependencies.get(module).into_iter().flatten() {
                    let mut imports = joined(&imports, import);
                    if next == start {
                        imports.sort();
                        return Some(imports);
                    } else if seen.insert(next) {
                        queue.push_back((next, imports));
                    }
                }
            }
            None
        };
        dependencies.keys().filter_map(through).collect()
    }
}

impl Module {
    fn add_import(&mut self, prefix: &[String], tree: UseTree) {
        let (name, alias) = match tree {
            UseTree::Path(path) => return self.add_import(&joined(prefix, &path.ident), *path.tree),
            UseTree::Group(group) => {
                return group.items.into_iter().for_each(|tree| self.add_import(prefix, tree));
            }
            UseTree::Glob(_) => {
                self.paths.push(prefix.to_vec());
                return self.globs.push(prefix.to_vec());
            }
            UseTree::Name(name) => (name.ident, None),
            UseTree::Rename(rename) => (rename.ident, Some(rename.rename.to_string())),
        };
        let path = if name == "self" { prefix.to_vec() } else { joined(prefix, &name) };
        self.imports.insert(alias.unwrap_or_else(|| path[path.len() - 1].clone()), path.clone());
        self.paths.push(path);
    }

    /// Works on tokens, so that it also finds the paths inside macros and attributes.
    fn add_paths(&mut self, tokens: TokenStream) {
        let (mut path, mut colons) = (Vec::new(), 0);
        for token in tokens {
            if matches!(&token, TokenTree::Punct(punct) if punct.as_char() == ':') {
                colons += 1;
                continue;
            }
            if colons != 2 || !matches!(token, TokenTree::Ident(_)) {
                self.paths.extend(Some(std::mem::take(&mut path)).filter(|path| path.len() > 1));
            }
            match token {
                TokenTree::Ident(name) => path.push(name.to_string()),
                TokenTree::Group(group) => self.add_paths(group.stream()),
                _ => {}
            }
            colons = 0;
        }
        self.paths.extend(Some(path).filter(|path| path.len() > 1));
    }
}

fn joined(prefix: &[String], last: &dyn ToString) -> Segments {
    [prefix, &[last.to_string()]].concat()
}

/// Whether `#[cfg(test)]` is among an item's attributes.
fn is_for_tests(item: TokenStream) -> bool {
    let mut attributes = item.into_iter().take_while(|token| !matches!(token, TokenTree::Ident(_)));
    attributes.any(|token| token.to_string().replace(' ', "") == "[cfg(test)]")
}

fn name_of(item: &Item) -> Option<&syn::Ident> {
    Some(match item {
        Item::Const(item) => &item.ident,
        Item::Enum(item) => &item.ident,
        Item::Fn(item) => &item.sig.ident,
        Item::Static(item) => &item.ident,
        Item::Struct(item) => &item.ident,
        Item::Trait(item) => &item.ident,
        Item::Type(item) => &item.ident,
        _ => return None,
    })
}

#[test]
fn no_modules_import_each_other() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let parsed = Crate::parse(&|module| {
        let file = if module.is_empty() { "lib".into() } else { module.join("/") };
        fs::read_to_string(source.join(file + ".rs")).unwrap()
    });
    assert!(parsed.dependencies()[&["write".to_owned()][..]].contains_key(&["cache".to_owned()][..]));
    let cycles = parsed.cycles();
    assert!(cycles.is_empty(), "{cycles:#?}");
}

#[test]
fn cycles_are_found_however_they_are_spelled() {
    for (source, cycles) in [
        ("mod a { use crate::b::B; struct A; } mod b { use crate::a::A; struct B; }", 1),
        ("mod a { fn f() { m!(crate::b::g()) } } mod b { fn g() { super::a::f() } }", 1),
        (
            "pub use b::B as C; pub use a::*; mod a { use crate::C; struct A; } mod b { use crate::A; struct B; }",
            1,
        ),
        ("mod a { use crate::b; } mod b { mod inner { use crate::c; } } mod c { use crate::a::{self}; }", 1),
        ("mod p { use self::b::B; mod a { use super::B; } mod b { use super::a; struct B; } }", 1),
        ("mod p { use self::a::A; struct P; mod a { use super::P; struct A; } }", 0),
        ("mod a { use crate::b; } mod b { #[cfg(test)] mod tests { use crate::a; } }", 0),
    ] {
        assert_eq!(Crate::parse(&|_| source.into()).cycles().len(), cycles, "{source}");
    }
}
