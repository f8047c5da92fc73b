import { useId } from "preact/hooks";

interface FieldProps<T extends string> {
  label: string;
  value: T;
  onChange: (value: T) => void;
}

interface TextFieldProps extends FieldProps<string> {
  hint?: string;
  type?: "text" | "password" | "number" | "search" | "date" | "datetime-local";
  placeholder?: string;
  pattern?: string;
  required?: boolean;
}

export function TextField({ label, hint, onChange, type = "text", ...input }: TextFieldProps) {
  const id = useId();
  // Preact has one set of attributes for each type, and those below suit them all.
  const typed = { type } as { type: "text" };
  return (
    <div class="field">
      <label for={id}>{label}</label>
      <input
        {...input}
        {...typed}
        id={id}
        min={type === "number" ? 1 : undefined}
        autocomplete="off"
        aria-describedby={hint && `${id}-hint`}
        onInput={(event) => onChange(event.currentTarget.value)}
      />
      {hint && <small id={`${id}-hint`}>{hint}</small>}
    </div>
  );
}

export interface Choice<T extends string = string> {
  value: T;
  label: string;
}

export function choicesOf(names: string[]): Choice[] {
  return names.map((name) => ({ value: name, label: name }));
}

export function SelectField<T extends string>({
  label,
  value,
  choices,
  onChange,
}: FieldProps<T> & { choices: Choice<T>[] }) {
  const id = useId();
  return (
    <div class="field">
      <label for={id}>{label}</label>
      <select id={id} value={value} onChange={(event) => onChange(event.currentTarget.value as T)}>
        {choices.map((choice) => (
          <option key={choice.value} value={choice.value}>
            {choice.label}
          </option>
        ))}
      </select>
    </div>
  );
}
