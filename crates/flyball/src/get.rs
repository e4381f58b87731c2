//! `flyball get`: objects as the server's tables, or whole.

use std::iter;

use anyhow::{Result, ensure};
use flyball_api::{
    Resource,
    kinds::{PartialObject, null_as_default},
    proto::{GetRequest, ListRequest, Selection, Target},
};
use flyball_manifests::{Session, Targets};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{connection::SessionArgs, terminal};

#[derive(clap::Args)]
pub struct Get {
    /// TYPE[,TYPE...] [NAME...] or TYPE/NAME...
    #[arg(value_name = "OBJECT", required = true)]
    words: Vec<String>,

    /// List the objects of every namespace
    #[arg(short = 'A', long)]
    all_namespaces: bool,

    /// List the objects with these labels, such as app=web,tier!=cache
    #[arg(short = 'l', long)]
    selector: Option<String>,

    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: Format,

    #[command(flatten)]
    session: SessionArgs,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Table,
    Wide,
    Name,
    Json,
    Yaml,
}

/// The JSON of one table or one object, as the format needs.
struct Response {
    resource: Resource,
    json: String,
}

impl Get {
    pub async fn run(self) -> Result<()> {
        let session = self.session.open().await?;
        let targets = session.catalog.targets(&self.words)?;
        let responses = match &targets {
            Targets::All(resources) => self.list(&session, resources).await?,
            Targets::Named(named) => self.fetch(&session, named).await?,
        };
        if !self.wants_tables() {
            let is_single = matches!(&targets, Targets::Named(named) if named.len() == 1);
            return terminal::print(&whole(&responses, is_single, self.output)?);
        }
        let text = self.tables(&responses)?;
        if text.is_empty() {
            let is_narrowed = !self.all_namespaces && responses.iter().any(|it| it.resource.is_namespaced());
            let place =
                if is_narrowed { format!(" in namespace {}", session.namespace) } else { String::new() };
            terminal::remark(format_args!("Nothing found{place}."));
        }
        terminal::print(&text)
    }

    fn wants_tables(&self) -> bool {
        !matches!(self.output, Format::Json | Format::Yaml)
    }

    async fn list(&self, session: &Session, resources: &[Resource]) -> Result<Vec<Response>> {
        let mut responses = Vec::new();
        for resource in resources {
            let mut selection = Selection::all(resource).labels(self.selector.as_deref().unwrap_or_default());
            if resource.is_namespaced() && !self.all_namespaces {
                selection = selection.namespace(&session.namespace);
            }
            let as_table = self.wants_tables();
            let mut request = ListRequest { selection: Some(selection), as_table, ..Default::default() };
            loop {
                let page = session.client.list(request.clone()).await?;
                let texts = page.objects.into_iter().map(|it| it.json).chain(as_table.then_some(page.table));
                responses.extend(texts.map(|json| Response { resource: resource.clone(), json }));
                request.continue_token = page.continue_token;
                if request.continue_token.is_empty() {
                    break;
                }
            }
        }
        Ok(responses)
    }

    async fn fetch(&self, session: &Session, named: &[(Resource, &str)]) -> Result<Vec<Response>> {
        ensure!(
            self.selector.is_none() && !self.all_namespaces,
            "-l and -A make lists, so they take no names"
        );
        let mut responses = Vec::new();
        for (resource, name) in named {
            let target = Some(Target::new(resource, &session.key(resource, name)));
            let request = GetRequest { target, as_table: self.wants_tables(), ..Default::default() };
            responses
                .push(Response { resource: resource.clone(), json: session.client.get(request).await?.json });
        }
        Ok(responses)
    }

    /// One table for each run of answers about one resource.
    fn tables(&self, responses: &[Response]) -> Result<String> {
        let runs: Vec<_> = responses.chunk_by(|a, b| a.resource == b.resource).collect();
        let mut tables = Vec::new();
        for run in &runs {
            let mut table = Table::default();
            for response in *run {
                table.append(serde_json::from_str(&response.json)?);
            }
            if !table.rows.is_empty() {
                tables.push(terminal::table(self.lay_out(&run[0].resource, &table, runs.len() > 1))?);
            }
        }
        Ok(tables.join(if self.output == Format::Name { "" } else { "\n" }))
    }

    fn lay_out(&self, resource: &Resource, table: &Table, name_kinds: bool) -> Vec<Vec<String>> {
        if self.output == Format::Name {
            return table
                .rows
                .iter()
                .map(|row| vec![resource.kubectl_name(&row.object.metadata.name)])
                .collect();
        }
        let is_shown = |column: &&Column| column.priority == 0 || self.output == Format::Wide;
        let with_namespace = self.all_namespaces && resource.is_namespaced();
        let headings =
            table.column_definitions.iter().filter(is_shown).map(|column| column.name.to_uppercase());
        let heading = with_namespace.then(|| "NAMESPACE".to_owned()).into_iter().chain(headings).collect();
        let rows = table.rows.iter().map(|row| {
            let shown =
                table.column_definitions.iter().zip(&row.cells).filter(|(column, _)| is_shown(column));
            let cells = shown.map(|(column, cell)| match cell {
                Value::String(name) if name_kinds && column.format == "name" => resource.kubectl_name(name),
                Value::String(text) => text.clone(),
                Value::Null => String::new(),
                other => other.to_string(),
            });
            with_namespace
                .then(|| row.object.metadata.namespace.to_string())
                .into_iter()
                .chain(cells)
                .collect()
        });
        iter::once(heading).chain(rows).collect()
    }
}

fn whole(responses: &[Response], is_single: bool, format: Format) -> Result<String> {
    let mut items =
        responses.iter().map(|it| serde_json::from_str(&it.json)).collect::<Result<Vec<Value>, _>>()?;
    let value = items.pop_if(|_| is_single).unwrap_or_else(|| {
        let mut list = json!({"apiVersion": "v1", "kind": "List"});
        list["items"] = items.into();
        list
    });
    encode(&value, format)
}

fn encode(value: &Value, format: Format) -> Result<String> {
    Ok(match format {
        Format::Yaml => serde_saphyr::to_string(value)?,
        _ => terminal::escape_json(&format!("{value:#}\n")),
    })
}

/// A `meta.k8s.io` Table.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Table {
    #[serde(deserialize_with = "null_as_default")]
    column_definitions: Vec<Column>,
    #[serde(deserialize_with = "null_as_default")]
    rows: Vec<Row>,
}

impl Table {
    fn append(&mut self, page: Self) {
        if self.column_definitions.is_empty() {
            self.column_definitions = page.column_definitions;
        }
        self.rows.extend(page.rows);
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Column {
    name: String,
    format: String,
    priority: i32,
}

#[derive(Deserialize)]
struct Row {
    cells: Vec<Value>,
    object: PartialObject,
}

#[cfg(test)]
mod tests {
    use flyball_api::document;

    use super::*;

    #[test]
    fn output_reads_back_the_same_and_holds_no_control_character() {
        let words =
            "yes y N off 0644 0o17 0X1f 0b1 1_000 1_ 089 1e3 .5 +1 ~ null .inf << = 1:30 2001-01-01 - #a a:";
        let others =
            ["", " a", "a: b", "a\n", "a\n\n b ", "\x1b[2J", "a\n\x1b\n", "\u{9b}\x7f", "a\r\nb", "\u{85}"];
        let long = format!("{}\u{9b} and  more ", "word ".repeat(40));
        for text in words.split(' ').chain(others).chain([long.as_str()]) {
            let value = json!({"list": [text, 0.5], text: text});
            for format in [Format::Json, Format::Yaml] {
                let output = encode(&value, format).unwrap();
                assert!(!output.contains(|c: char| c.is_control() && c != '\n'), "{output:?}");
                assert_eq!(
                    document::read_yaml(output.as_bytes()).map(|it| it.value),
                    Ok(value.clone()),
                    "{output}"
                );
            }
        }
    }
}
