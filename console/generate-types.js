// This script writes src/api/schema.d.ts from docs/openapi.json.

import { readFileSync, writeFileSync } from "node:fs";
import openapiTS, { astToString } from "openapi-typescript";

const document = JSON.parse(readFileSync("../docs/openapi.json", "utf8"));

// The document refers to this schema and lacks it. These lines can go once it has it.
document.components.schemas.CordonResult ??= {
  type: "object",
  required: ["to_do", "problems"],
  properties: {
    to_do: { type: "array", items: { type: "string" } },
    problems: { type: "array", items: { $ref: "#/components/schemas/Problem" } },
  },
};

writeFileSync(
  "src/api/schema.d.ts",
  astToString(await openapiTS(document, { defaultNonNullable: false })),
);
