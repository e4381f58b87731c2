//! Turns bytes into edits that follow an OpenAPI schema. Most random changes to an object's text only
//! break its syntax or name an unknown field; these reach defaults and validation.

use serde_json::{Value, json};

#[rustfmt::skip]
const WORDS: &[&str] = &[
    "", "a", "b", "web", "A", "é", "a.b/c", "*", "*.a.b", "/", "/a", "..", "a/../b", "0", "1", "-1", "0-2", "50%",
    "101%", "500m", "1Gi", "9e28", "-9e28", "cpu", "memory", "storage", "hugepages-2Mi", "10.0.0.1", "10.0.0.0/8",
    "::1", "None", "True", "In", "Exists", "Gt", "* * * * *", "1h", "YQ==", "metadata.name", ".spec.a", "object",
    "array", "string", "integer", "map", "set", "2025-01-01T00:00:00Z", "2025-01-01T00:00:00.000000Z",
    "0001-01-01T00:00:00Z", "9999-12-31T23:59:59Z", "http://a.b:80/c?d=e",
];
const NUMBERS: &[i64] =
    &[0, 1, 2, 3, -1, 80, 100, 65_536, i32::MAX as i64, i32::MIN as i64, i64::MAX, i64::MIN];
const MAX_STEPS: usize = 16;

/// The bytes that are left. Past their end, every choice is the first.
pub struct Edits<'a>(&'a [u8]);

/// Splits an input into its first line, which is a JSON object, and the rest.
pub fn first_line(input: &[u8]) -> Option<(Value, &[u8])> {
    let mut parts = input.splitn(2, |&byte| byte == b'\n');
    let object = serde_json::from_slice(parts.next()?).ok().filter(Value::is_object)?;
    Some((object, parts.next().unwrap_or_default()))
}

impl<'a> Edits<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    pub fn below(&mut self, count: usize) -> usize {
        self.0.split_off_first().map_or(0, |&byte| usize::from(byte) % count)
    }

    /// Sets or clears a few fields. `types` holds the schemas that references name.
    pub fn change(&mut self, object: &mut Value, schema: &Value, types: &Value) {
        for _ in 0..self.below(8) {
            self.descend(object, schema, types, MAX_STEPS);
        }
    }

    fn descend(&mut self, value: &mut Value, schema: &Value, types: &Value, steps: usize) {
        let schema = resolve(schema, types);
        if steps == 0 || steps < MAX_STEPS && self.below(16) == 15 {
            *value = Value::Null;
        } else if let Some((name, schema)) = self.field(schema) {
            if !value.is_object() {
                *value = json!({});
            }
            self.descend(&mut value[name], schema, types, steps - 1);
        } else if let Some(schema) = schema.get("items") {
            let mut items = if let Value::Array(items) = value.take() { items } else { Vec::new() };
            let index = self.below(items.len() + 1);
            if index == items.len() {
                items.push(items.last().filter(|_| self.below(2) == 0).cloned().unwrap_or_default());
            }
            self.descend(&mut items[index], schema, types, steps - 1);
            *value = items.into();
        } else {
            *value = self.scalar(schema);
        }
    }

    fn field<'s>(&mut self, schema: &'s Value) -> Option<(String, &'s Value)> {
        match schema["properties"].as_object().filter(|fields| !fields.is_empty()) {
            Some(fields) => fields.iter().nth(self.below(fields.len())).map(|(name, it)| (name.clone(), it)),
            None => schema.get("additionalProperties").map(|values| (self.word(), values)),
        }
    }

    fn scalar(&mut self, schema: &Value) -> Value {
        if let Some(choices) = schema["enum"].as_array()
            && let Some(choice) = choices.get(self.below(choices.len() + 1))
        {
            return choice.clone();
        }
        let any = ["string", "integer", "number", "boolean", "object"];
        match schema["type"].as_str().unwrap_or_else(|| any[self.below(any.len())]) {
            "string" => self.word().into(),
            "integer" => NUMBERS[self.below(NUMBERS.len())].into(),
            "number" => (NUMBERS[self.below(NUMBERS.len())] as f64 / 2.0).into(),
            "boolean" => (self.below(2) == 0).into(),
            _ => json!({}),
        }
    }

    /// A word that means something to some field, or else the next few bytes.
    fn word(&mut self) -> String {
        if let Some(&word) = WORDS.get(self.below(WORDS.len() * 3 / 2)) {
            return word.into();
        }
        let length = self.below(40).min(self.0.len());
        String::from_utf8_lossy(self.0.split_off(..length).unwrap_or_default()).into()
    }
}

fn resolve<'s>(schema: &'s Value, types: &'s Value) -> &'s Value {
    let reference = schema["$ref"].as_str().or(schema["allOf"][0]["$ref"].as_str());
    reference.and_then(|path| types.get(path.rsplit('/').next()?)).unwrap_or(schema)
}
