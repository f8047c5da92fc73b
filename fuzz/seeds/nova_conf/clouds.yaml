clouds:
  a: &a
    auth: { auth_url: "https://cloud.example.org:5000/v3", username: u, password: 0123, project_name: p }
    region_name: one
  b:
    <<: *a
    auth_type: v3applicationcredential
    auth: { auth_url: "http://cloud.example.org", application_credential_id: i, application_credential_secret: s }
