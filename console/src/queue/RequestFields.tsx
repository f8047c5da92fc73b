import { useQuery } from "@tanstack/preact-query";
import { api, documentOf } from "../api/client";
import type { Caller } from "../api/types";
import { choicesOf, SelectField, TextField } from "../components/Field";
import { ErrorNote } from "../components/ProblemNote";
import { describeTemplate } from "./describe";
import { DEFAULT_DURATION, EMPTY_FORM, type RequestForm } from "./form";

interface RequestFieldsProps {
  caller: Caller;
  form: RequestForm;
  onChange: (form: RequestForm) => void;
}

export function RequestFields({ caller, form, onChange }: RequestFieldsProps) {
  const templates = useQuery({
    queryKey: ["templates"],
    queryFn: () => documentOf(api.GET("/api/v1/gpr-template/list")),
  });
  const devices = useQuery({
    queryKey: ["devices"],
    queryFn: () => documentOf(api.GET("/v1/devices")),
  });
  const items = templates.data?.data.items ?? [];
  const template = items.find(({ name }) => name === form.template);
  const pools = caller.pools.filter(({ name }) => !form.pool || name === form.pool);
  const gpus =
    devices.data?.entries.filter(({ pool }) => pools.some(({ name }) => name === pool)) ?? [];
  const types = [...new Set(gpus.flatMap((gpu) => gpu.types.map((type) => type.type_name)))];
  const guests = [...new Set(pools.flatMap((pool) => pool.guests))];

  const bind = (name: keyof RequestForm) => ({
    value: form[name],
    onChange: (value: string) => onChange({ ...form, [name]: value }),
  });
  const unset = (words: string) => (template ? "As in the template" : words);
  const withUnset = (label: string, names: string[]) => [{ value: "", label }, ...choicesOf(names)];
  const chooseTemplate = (name: string) =>
    onChange({
      ...EMPTY_FORM,
      template: name,
      duration: name ? "" : DEFAULT_DURATION,
      startAt: form.startAt,
    });
  const choosePool = (pool: string) => onChange({ ...form, pool, type: "", nodes: "", guest: "" });
  return (
    <>
      <div class="stack tight">
        <SelectField
          label="Template"
          value={form.template}
          onChange={chooseTemplate}
          choices={withUnset(
            "None",
            items.map(({ name }) => name),
          )}
        />
        {template && <small>{describeTemplate(template)}</small>}
      </div>
      <ErrorNote error={templates.error} tone="warning" heading="Could not load the templates." />
      <ErrorNote error={devices.error} tone="warning" heading="Could not load the types." />
      <div class="fields">
        {caller.pools.length > 1 && (
          <SelectField
            label="Pool"
            value={form.pool}
            onChange={choosePool}
            choices={withUnset(
              unset("The first with room"),
              caller.pools.map(({ name }) => name),
            )}
          />
        )}
        <TextField
          label="Memory in GB"
          type="number"
          placeholder={unset("The largest type")}
          {...bind("memory")}
        />
        <SelectField
          label="Type"
          choices={withUnset(unset("By memory"), types)}
          {...bind("type")}
        />
        <TextField label="Devices" type="number" placeholder={unset("1")} {...bind("size")} />
        {pools.some((pool) => pool.of_cluster) && (
          <TextField label="Hosts" type="number" placeholder={unset("1")} {...bind("nodes")} />
        )}
        <SelectField
          label="Priority"
          choices={withUnset(unset("Default"), ["low", "medium", "high"])}
          {...bind("priority")}
        />
        <TextField
          label="Duration"
          hint="Such as 30m, 2h or 1d"
          placeholder={unset("")}
          required={!template}
          {...bind("duration")}
        />
        <TextField
          label="Book from"
          hint="Empty means as soon as possible"
          type="datetime-local"
          {...bind("startAt")}
        />
        {guests.length > 0 && (
          <SelectField
            label="Guest to start"
            choices={withUnset("None", guests)}
            {...bind("guest")}
          />
        )}
      </div>
    </>
  );
}
