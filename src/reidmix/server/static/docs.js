// Without a null `validatorUrl`, Swagger UI would send the address of the schema to its maker.
SwaggerUIBundle({ url: "openapi.json", dom_id: "#swagger-ui", validatorUrl: null });
