//! The OpenAPI document, made from the routes and their types. `docs/openapi.json` is a copy.

use axum::Json;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme};
use utoipa::openapi::{Content, Info, OpenApi, Ref, ResponseBuilder};

/// What any route can answer, with whether it takes a body to do so.
const REFUSALS: [(&str, &str, bool); 6] = [
    ("400", "The request is malformed", false),
    ("401", "Over TCP, it is from no known client", false),
    ("403", "The caller lacks the role", false),
    ("408", "The body came too slowly", true),
    ("413", "The body is too large", true),
    ("503", "The daemon is starting, or cannot use its database", false),
];

fn document() -> OpenApi {
    let mut document = super::public_routes().into_openapi();
    document.info = Info::new("vgpuctl", "1");
    document.info.description = Some(
        "A host's GPUs, and jobs that cut them. On the unix socket the caller is known by its user. Over TCP it \
         sends a token or a client certificate. GET takes a reader, and all else an administrator."
            .into(),
    );
    let components = document.components.get_or_insert_default();
    components.add_security_scheme("token", SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer)));
    components.add_security_scheme(
        "certificate",
        SecurityScheme::MutualTls { description: None, extensions: None, deprecated: None },
    );
    document.security =
        Some(["token", "certificate"].map(|name| SecurityRequirement::new(name, [""; 0])).into());
    for operation in
        document.paths.paths.values_mut().flat_map(|path| path.get.iter_mut().chain(&mut path.put))
    {
        let has_body = operation.request_body.is_some();
        for (status, description, _) in
            REFUSALS.into_iter().filter(|(.., takes_body)| has_body || !takes_body)
        {
            let content = Content::new(Some(Ref::from_schema_name("ErrorResponse")));
            let response =
                ResponseBuilder::new().description(description).content("application/json", content);
            operation.responses.responses.insert(status.into(), response.into());
        }
    }
    document
}

/// Get this document
#[utoipa::path(get, path = "/v1/openapi.json", operation_id = "getOpenApi", responses((status = OK, description = "The document", body = Object)))]
pub async fn serve() -> Json<OpenApi> {
    Json(document())
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_copy_in_the_docs_is_current() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/openapi.json");
        let current = super::document().to_pretty_json().unwrap() + "\n";
        if std::env::var_os("VGPUCTL_TEST_REWRITE").is_some() {
            std::fs::write(path, &current).unwrap();
        }
        assert!(
            std::fs::read_to_string(path).unwrap() == current,
            "run this test with VGPUCTL_TEST_REWRITE=1"
        );
    }
}
