//! Events. They are stored as the core kind; `events.k8s.io/v1` shows them under other field names
//! and asks more of a new one.

use flyball_api::{Resource, Scope::Namespaced, names, well_known::namespaces};
use serde_json::Value;

use crate::{Column, Conversion, Definition, Edit, Field, Format, Part, Rules, Selectable};

const CORE: Resource = Resource::new("v1", "Event", "events", Namespaced);
const EVENTS_API: Resource = Resource::new("events.k8s.io/v1", "Event", "events.events.k8s.io", Namespaced);
/// Each field's name in the core kind and in `events.k8s.io`.
const RENAMED: [(&str, &str); 7] = [
    ("involvedObject", "regarding"),
    ("message", "note"),
    ("reportingComponent", "reportingController"),
    ("source", "deprecatedSource"),
    ("firstTimestamp", "deprecatedFirstTimestamp"),
    ("lastTimestamp", "deprecatedLastTimestamp"),
    ("count", "deprecatedCount"),
];

pub fn core_definition() -> Definition {
    with_name_last(Definition::new(CORE, Event::Core))
}

pub fn definitions() -> Vec<Definition> {
    vec![with_name_last(Definition::new(EVENTS_API, Event::EventsApi)).view(EventsApiView(CORE))]
}

fn with_name_last(mut definition: Definition) -> Definition {
    let name = definition.columns.remove(0);
    definition.columns.push(name.wide());
    definition.short_name("ev")
}

#[derive(Clone, Copy, PartialEq)]
enum Event {
    Core,
    EventsApi,
}

impl Event {
    /// This form's name for a field of the core kind.
    fn name(self, core: &'static str) -> &'static str {
        let renamed = RENAMED.into_iter().find(|(name, _)| self == Self::EventsApi && *name == core);
        renamed.map_or(core, |(_, new_name)| new_name)
    }

    fn get<'a>(self, event: Field<'a>, core: &'static str) -> Field<'a> {
        event.get(self.name(core))
    }

    fn source(self, event: Field) -> String {
        let source = self.get(event, "source");
        let component =
            source.get("component").as_str().unwrap_or(self.get(event, "reportingComponent").str());
        match source.get("host").as_str().unwrap_or(event.get("reportingInstance").str()) {
            "" => component.into(),
            instance => format!("{component}, {instance}"),
        }
    }

    fn object(self, event: Field) -> String {
        let object = self.get(event, "involvedObject");
        let kind = object.get("kind").str().to_lowercase();
        object.get("name").as_str().map_or(kind.clone(), |name| format!("{kind}/{name}"))
    }

    fn seen(self, name: &str, paths: &'static [&'static str]) -> Column {
        Column::new(name, "string", move |event, now| {
            let then = paths.iter().find_map(|path| event.at(self.name(path)).time());
            then.map_or_else(|| "<unknown>".into(), |then| Column::elapsed(then, now)).into()
        })
    }
}

impl Rules for Event {
    fn is_garbage_collected(&self) -> bool {
        false
    }

    fn name_format(&self) -> Format {
        if *self == Self::Core { names::path_segment } else { names::dns_subdomain }
    }

    fn validate(&self, event: Field) {
        let (home, about) =
            (event.at("metadata.namespace").str(), self.get(event, "involvedObject").get("namespace"));
        let is_at_home = match (about.str(), event.has("eventTime")) {
            ("", true) => home == "default" || home == namespaces::SYSTEM,
            ("", false) => home == "default",
            (namespace, has_time) => has_time || namespace == home,
        };
        if !is_at_home {
            about.invalid("does not match event.namespace");
        }
        if event.has("eventTime") {
            self.get(event, "reportingComponent").required().format(names::qualified_name);
            for name in ["reportingInstance", "action", "reason"] {
                event.get(name).required().max_bytes(128);
            }
            self.get(event, "message").max_bytes(1024);
        }
        if let Some(series) = event.get("series").present().filter(|_| *self == Self::EventsApi) {
            series.get("count").at_least(2);
            series.get("lastObservedTime").required();
        }
    }

    fn validate_create(&self, event: Field) {
        if *self == Self::EventsApi {
            event.get("eventTime").required();
            event.get("type").required().one_of(&["Normal", "Warning"]);
            for name in ["source", "firstTimestamp", "lastTimestamp", "count"] {
                self.get(event, name).unless_zero().must(false, "needs to be unset");
            }
        }
    }

    fn validate_update(&self, new: Field, old: Field, _part: Part) {
        if *self == Self::EventsApi {
            new.immutable_fields(old, &RENAMED.map(|(_, new_name)| new_name));
            new.immutable_fields(
                old,
                &["reason", "type", "eventTime", "action", "related", "reportingInstance"],
            );
        }
    }

    fn columns(&self) -> Vec<Column> {
        let form = *self;
        let count =
            move |event: Field| event.at("series.count").as_int().or(form.get(event, "count").as_int());
        vec![
            form.seen(
                "Last Seen",
                &["series.lastObservedTime", "lastTimestamp", "firstTimestamp", "eventTime"],
            ),
            Column::text_at("Type", "type", ""),
            Column::text_at("Reason", "reason", ""),
            Column::text("Object", move |event| form.object(event)),
            Column::text("Subobject", move |event| {
                form.get(event, "involvedObject").get("fieldPath").str().into()
            })
            .wide(),
            Column::text("Source", move |event| form.source(event)).wide(),
            Column::text("Message", move |event| form.get(event, "message").str().trim().into()),
            form.seen("First Seen", &["firstTimestamp", "eventTime"]).wide(),
            Column::new("Count", "string", move |event, _| count(event).unwrap_or(1).into()).wide(),
        ]
    }

    fn selectable_fields(&self) -> Vec<Selectable> {
        let field = |core: &'static str, rest: &str| Selectable::at(&[self.name(core), rest].concat());
        let about = [".kind", ".namespace", ".name", ".uid", ".apiVersion", ".resourceVersion", ".fieldPath"];
        let own = ["reason", "type", "reportingComponent"].map(|name| field(name, ""));
        let source = Selectable::at("source.component").or_at("reportingComponent").named("source");
        let about = about.into_iter().map(|rest| field("involvedObject", rest));
        about.chain(own).chain((*self == Self::Core).then_some(source)).collect()
    }

    fn allows_create_on_update(&self) -> bool {
        true
    }
}

struct EventsApiView(Resource);

impl Conversion for EventsApiView {
    fn stored_as(&self) -> &Resource {
        &self.0
    }

    fn read(&self, event: &mut Value) {
        rename(event, RENAMED);
        for name in ["reportingController", "reportingInstance"] {
            if event[name] == "" {
                event.unset(name);
            }
        }
        event.set("apiVersion", "events.k8s.io/v1");
    }

    fn write(&self, event: &mut Value) {
        rename(event, RENAMED.map(|(core, new_name)| (new_name, core)));
        event.or_insert("reportingComponent", "").or_insert("reportingInstance", "").set("apiVersion", "v1");
    }
}

fn rename(event: &mut Value, names: [(&str, &str); 7]) {
    let Some(fields) = event.as_object_mut() else { return };
    for (from, to) in names {
        if let Some(value) = fields.remove(from) {
            fields.insert(to.into(), value);
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::testing::{assert_invalid_fields, definition_of, row, stored};

    const EVENTS_API: &str = "{apiVersion: events.k8s.io/v1, kind: Event, type: Normal, reason: Moved, action: Move, note: gone,
        eventTime: '2025-01-01T00:30:00.000000Z', reportingController: a.io/b, reportingInstance: c, regarding: {kind: Pod, name: d}}";

    #[test]
    fn both_forms_show_the_same_event() {
        let original = stored(EVENTS_API);
        let (view, mut event) = (definition_of(&original).conversion.unwrap(), original.clone());
        view.write(&mut event);
        assert_eq!(stored(&event.to_string()), event);
        assert_eq!(
            [row(&original), row(&event)],
            ["30m | Normal | Moved | pod/d |  | a.io/b, c | gone | 30m | 1 | one"; 2]
        );
        view.read(&mut event);
        assert_eq!(event, original);
    }

    #[test]
    fn the_events_api_form_is_selected_by_its_own_names() {
        let event = stored(EVENTS_API);
        assert_eq!(definition_of(&event).selectable_values(&event)[..3], ["Pod", "", "d"]);
    }

    #[test]
    fn the_events_api_form_is_strict() {
        assert_invalid_fields(
            EVENTS_API,
            &[
                ("{eventTime: null, deprecatedCount: 1}", "eventTime deprecatedCount"),
                ("action: ''", "action"),
            ],
            &[
                ("note: back", "note"),
                ("series: {count: 2, lastObservedTime: '2025-01-01T00:40:00.000000Z'}", ""),
            ],
        );
    }
}
