// This script writes src/api/schema.d.ts from docs/openapi.json.

import { readFileSync, writeFileSync } from "node:fs";
import openapiTS, { astToString } from "openapi-typescript";

const document = JSON.parse(readFileSync("../docs/openapi.json", "utf8"));

writeFileSync(
  "src/api/schema.d.ts",
  astToString(await openapiTS(document, { defaultNonNullable: false })),
);
