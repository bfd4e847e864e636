INJECTION_PAYLOAD = "<img src=x onerror=alert(1)>$_$"
