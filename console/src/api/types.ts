// These are the API's documents. `npm run types` generates the schema from docs/openapi.json.

import type { components } from "./schema";

type Schemas = components["schemas"];

export type Caller = Schemas["Caller"];
export type CordonResult = Schemas["CordonResult"];
export type Fleet = Schemas["Fleet"];
export type FleetGpu = Schemas["FleetGpu"];
export type FleetHost = Schemas["FleetHost"];
export type Gpu = Schemas["Gpu"];
export type GpuMap = Schemas["GpuMap"];
export type GpuStatus = Schemas["GpuStatus"];
export type Guest = Schemas["Guest"];
export type Job = Schemas["Job"];
export type JobOptions = Schemas["CreatePartition"]["properties"];
export type NewRequest = Schemas["NewRequest"];
export type Pool = Schemas["Pool"];
export type PoolRequest = Schemas["Request"];
export type Problem = Schemas["Problem"];
export type Step = Schemas["Step"];
export type Template = Schemas["Template"];
export type Usage = Schemas["Usage"];
export type UsageGrouping = Schemas["UsageGrouping"];
export type UsageRow = Schemas["UsageRow"];
export type UseKind = Schemas["UseKind"];
